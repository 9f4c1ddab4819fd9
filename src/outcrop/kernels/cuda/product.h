// Matrix products on tensor cores, straight from the quantised bytes.
//
// A warp takes 16 rows of weights and 128 columns at a step. The raw bytes are staged in shared memory, where blocks
// of any size can be read cheaply. Lane (g, t) decodes group t of rows g and g + 8 into halves, in registers. A sum's
// terms may come in any order, so those need no shuffle to be an mma's operands, given the same group of the inputs.
#pragma once

template <class F> FN void decode(u32 (&out)[16], const u8* row, int g, const u8* book) {
    if constexpr (F::BLOCK > 1) {
        Group<F> group(row, g, book);
        UNROLL for (int i = 0; i < 16; i++) {
            float scale = group.scale[i / 8], offset = group.offset[i / 8];
            u32 codes = pick_bytes(group.codes.w[i / 2], 0x64646464, i % 2 ? 0x4342 : 0x4140);  // halves of 1024 + code
            out[i] = scale_halves(codes, (0x6400 + F::BIAS) * 0x10001, halves(scale, scale),
                                  F::OFFSET ? halves(offset, offset) : 0);
        }
    } else {
        u32 raw[8 * F::SIZE];
        load_words<8 * F::SIZE, 16>(raw, row + 32 * F::SIZE * g);
        UNROLL for (int i = 0; i < 16; i++) {
            if constexpr (F::SIZE == 4) out[i] = halves(bits_float(raw[2 * i]), bits_float(raw[2 * i + 1]));
            else if constexpr (same<F, F16>) out[i] = raw[i];
            else out[i] = halves(bits_float(raw[i] << 16), bits_float(raw[i] & 0xffff0000));
        }
    }
}

// A warp's 16 rows, staged `pitch` bytes apart. Each keeps its offset from a multiple of 16.
template <class F> struct Staged {
    const u8* weights;
    u8* shared;
    int row_bytes, rows, pitch;

    FN const u8* start(int r, int col) const {
        return weights + (i64)least(r, rows - 1) * row_bytes + (u32)col / F::BLOCK * F::SIZE;
    }

    FN void fetch(int r, int col, int cols, int first_chunk, int chunk_step) const {
        const u8* from = start(r, col);
        int skip = (u32)(u64)from & 15, bytes = skip + (u32)cols / F::BLOCK * F::SIZE;
        for (int at = 16 * first_chunk; at < bytes; at += 16 * chunk_step)
            copy_async(shared + r * pitch + at, from - skip + at);
    }

    // This lane's share of the step that is `step` on from column `col`; zeros past `cols` more columns.
    FN void unpack(u32 (&out)[2][16], int col, int step, int cols, const u8* book) const {
        int g = 4 * step + lane() % 4;
        UNROLL for (int half = 0; half < 2; half++) {
            int r = lane() / 4 + 8 * half;
            if (32 * g < cols) decode<F>(out[half], shared + r * pitch + ((u32)(u64)start(r, col) & 15), g, book);
            else
                UNROLL for (int i = 0; i < 16; i++) out[half][i] = 0;
        }
    }
};

// Where the c-th run of 8 inputs lies in a token's staged row, such that a warp's reads meet no bank twice.
FN int swizzled(int c, int token) { return (c & ~15) | ((c & 3) << 2 | (c >> 2 & 3)) ^ (token & 1) << 2; }

FN void multiply(float (&sum)[4], const u32 (&w)[2][16], const uint4* x, int token, bool present) {
    UNROLL for (int j = 0; j < 4; j++) {
        uint4 b = present ? x[swizzled(lane() % 4 * 4 + j, token)] : uint4{0, 0, 0, 0};
        mma(sum, w[0][4 * j], w[1][4 * j], w[0][4 * j + 1], w[1][4 * j + 1], b.x, b.y);
        mma(sum, w[0][4 * j + 2], w[1][4 * j + 2], w[0][4 * j + 3], w[1][4 * j + 3], b.z, b.w);
    }
}

// Loads that can come before await_previous() go to L2: L1 may still hold an earlier layer's values.
FN Job job_of(const Product& a, int y, int tile) {
    if (!a.routes.jobs) return {(u8*)a.weights, nullptr, y * tile, least(tile, __ldcg(a.size) - y * tile)};
    const u64* words = (const u64*)(a.routes.jobs + y);
    u64 weights = __ldcg(words), source = __ldcg(words + 1), range = __ldcg(words + 2);
    if (y >= __ldcg(a.routes.sizes)) return {};
    return {(u8*)weights + a.weights, source ? (const u8*)source + a.weights : nullptr, (int)range, (int)(range >> 32)};
}

FN int output_row(const Product& a, const Job& job, int i) {
    return a.routes.jobs ? __ldcg(a.routes.order + job.first + i) : job.first + i;
}

// Eight inputs from column c. Loading is apart from the rest, so that several loads can be in flight.
struct Inputs {
    float4 x[2], up[2];

    FN void load(const Product& a, const float* row, int c) {
        UNROLL for (int i = 0; i < 2; i++) {
            x[i] = c < a.cols ? __ldcg((const float4*)(row + c) + i) : float4{0, 0, 0, 0};
            up[i] = c < a.cols && a.swiglu ? __ldcg((const float4*)(row + a.cols + c) + i) : float4{1, 1, 1, 1};
        }
    }

    FN uint4 activated(const Product& a) {
        float *v = (float*)x, gain = a.swiglu ? 1 : a.silu;
        if (gain)
            UNROLL for (int i = 0; i < 8; i++)
                v[i] = __fdividef(gain * v[i], 1 + fast_exp(-gain * v[i])) * ((float*)up)[i];
        return {halves(v[0], v[1]), halves(v[2], v[3]), halves(v[4], v[5]), halves(v[6], v[7])};
    }
};

template <class F> FN void fetch_book(const Product& a, u8* shared) {
    FEW(i, F::BOOK_BYTES / 16) copy_async(shared + 16 * i, a.book + F::BOOK + 16 * i);
}

// A pulled expert crosses PCIe inside the kernel that uses it, so hits and pulls overlap with no second stream.
FN void pull_rows(const Job& job, i64 first_byte, i64 bytes) {
    if (!job.source) return;
    if ((u64)job.source & 1) copy_bytes<true>(job.weights + first_byte, job.source - 1 + first_byte, bytes, 0, 1);
    else copy_bytes(job.weights + first_byte, job.source + first_byte, bytes, 0, 1);
    __threadfence();
    sync();
}

// Adds up the parts of a sum that several blocks shared, in a fixed order, in the block that ends last.
FN void join_splits(const Product& a, const Job& job, int row, int rows) {
    __shared__ int arrived;
    int* arrivals = a.arrivals + blockIdx.y * gridDim.x + blockIdx.x;
    __threadfence();
    sync();
    if (member() == 0) arrived = take(arrivals, 1);
    sync();
    if (arrived < (int)gridDim.z - 1) return;
    __threadfence();
    if (member() == 0) *arrivals = 0;
    FEW(i, 16 * job.count)
        if (i % 16 < rows) {
            int token = job.first + i / 16;
            float sum = 0;
            UNROLL_BY(5) for (int z = 0; z < gridDim.z; z++)
                sum += __ldcg(a.partial + ((i64)token * gridDim.z + z) * a.rows + row + i % 16);
            a.y[token][row + i % 16] = sum;
        }
}

// Up to 8 tokens. The block takes 16 rows, and its warps share the columns.
template <class F> FN void product_thin(const Product& a, Team t) {
    if (a.beside) release_next();
    else if (!a.early) begin();
    bool waiting = a.early && !a.beside;
    Job job = job_of(a, t.y, 8);
    if (job.count > 0) {
        int row = 16 * t.x, rows = least(16, a.rows - row), row_bytes = bytes_of<F>(a.cols), token = lane() / 4;
        Staged<F> staged{job.weights + (i64)row * row_bytes, t.shared + F::BOOK_BYTES, row_bytes, rows, a.pitch};
        float (*sums)[8][16] = (float (*)[8][16])(staged.shared + 16 * a.pitch), sum[4] = {};
        uint4* x = (uint4*)(sums + warps());
        int first_row = output_row(a, job, 0);
        fetch_book<F>(a, t.shared);
        pull_rows(job, (i64)row * row_bytes, (i64)rows * row_bytes);
        for (int col = blockIdx.z * a.span; col < a.cols; col += gridDim.z * a.span) {
            int cols = least(a.span, a.cols - col), steps = ceil_div(cols, 128);
            WARPS(r, 16) staged.fetch(r, col, cols, lane(), 32);
            if (waiting) begin(), waiting = false;
            UNROLL_BY(1) for (int i = 0; i < job.count; i++) {
                const float* from = a.x[(i ? output_row(a, job, i) : first_row) / a.pairs_per_row];
                UNROLL_BY(1) for (int c = member(); c < 16 * steps; c += 2 * members()) {
                    Inputs in[2];
                    UNROLL for (int j = 0; j < 2; j++)
                        in[j].load(a, from, c + j * members() < 16 * steps ? col + 8 * (c + j * members()) : a.cols);
                    UNROLL for (int j = 0; j < 2; j++)
                        if (c + j * members() < 16 * steps)
                            x[i * a.span / 8 + swizzled(c + j * members(), i)] = in[j].activated(a);
                }
            }
            finish_copies();
            sync();
            WARPS(step, steps) {
                u32 w[2][16];
                staged.unpack(w, col, step, cols, t.shared);
                multiply(sum, w, x + token * a.span / 8 + 16 * step, token, token < job.count);
            }
            UNROLL for (int i = 0; i < 4; i++) sums[warp()][lane() % 4 * 2 + i % 2][lane() / 4 + i / 2 * 8] = sum[i];
            sync();
        }
        FEW(i, 16 * job.count)
            if (i % 16 < rows) {
                float total = 0;
                for (int w = 0; w < warps(); w++) total += sums[w][i / 16][i % 16];
                int out = i < 16 ? first_row : output_row(a, job, i / 16);
                (gridDim.z > 1 ? a.partial + ((i64)out * gridDim.z + blockIdx.z) * a.rows : a.y[out])[row + i % 16] =
                    total;
            }
        if (gridDim.z > 1) join_splits(a, job, row, rows);
    }
    // A kernel must not end before the one it follows, or the next would not wait for that one.
    if (waiting || (a.beside && t.x + t.y + blockIdx.z == 0)) await_previous();
}

// The same for float weights in full precision, at any row length. A warp takes a row.
template <class F> FN void product_exact(const Product& a, Team t) {
    Job job = job_of(a, t.y, 8);  // an expert's job may be longer
    int row = 8 * t.x, rows = least(8, a.rows - row);
    if (job.count <= 0) return;
    pull_rows(job, (i64)row * a.cols * F::SIZE, (i64)rows * a.cols * F::SIZE);
    WARPS(item, rows * job.count) {
        int r = row + item % rows, out = output_row(a, job, item / rows);
        const F* w = (const F*)job.weights + (i64)r * a.cols;
        const float* x = a.x[out / a.pairs_per_row];
        float sum =
            warp_sum(a.cols, [&](int c) { return w[c].get() * activate(a, x[c], a.swiglu ? x[a.cols + c] : 0); });
        if (lane() == 0) a.y[out][r] = sum;
    }
}

// For product_wide: the activated inputs as halves, each row padded with zeros to whole steps.
FN void pack(const Product& a, Team t) {
    int chunks = ceil_div(a.cols, 128) * 16;
    if (t.x >= (a.routes.jobs && a.pairs_per_row == 1 ? a.routes.sizes[1] : *a.size)) return;
    int r = a.routes.jobs && a.pairs_per_row == 1 ? a.routes.order[t.x] : t.x;
    FEW(c, chunks) {
        Inputs in;
        in.load(a, a.x[r], 8 * c);
        ((uint4*)a.packed)[(i64)r * chunks + c] = in.activated(a);
    }
}

// Up to TOKENS tokens. Each warp takes its own 16 rows, and fetches their next bytes while it multiplies.
template <class F, int TOKENS> FN void product_wide(const Product& a, Team t) {
    constexpr int SPAN = F::BLOCK > 128 ? F::BLOCK : 128;
    __shared__ int outputs[TOKENS], sources[TOKENS];
    Job job = job_of(a, t.y, TOKENS);
    if (job.count <= 0) return;
    int row = 16 * (t.x * warps() + warp()), rows = least(16, a.rows - row), row_bytes = bytes_of<F>(a.cols);
    int steps = ceil_div(a.cols, 128), tokens = ceil_div(job.count, 8) * 8;
    uint4(*x)[TOKENS][16] = (uint4(*)[TOKENS][16])(t.shared + F::BOOK_BYTES);
    Staged<F> staged{job.weights + (i64)row * row_bytes, (u8*)(x + 2) + 16 * warp() * a.pitch, row_bytes, rows,
                     a.pitch};
    FEW(i, tokens) outputs[i] = output_row(a, job, least(i, job.count - 1)), sources[i] = outputs[i] / a.pairs_per_row;
    sync();
    auto fetch_inputs = [&](int step) {
        EACH(i, 16 * tokens)
            copy_async(x[step & 1][i / 16] + swizzled(i % 16, i / 16),
                       (uint4*)a.packed + ((i64)sources[i / 16] * steps + step) * 16 + i % 16);
    };
    auto fetch_weights = [&](int col) {
        if (rows > 0)
            UNROLL for (int r = 0; r < 16; r += 8)
                staged.fetch(r + lane() / 4, col, least(SPAN, a.cols - col), lane() % 4, 4);
    };
    fetch_book<F>(a, t.shared), fetch_weights(0), fetch_inputs(0);
    float sum[TOKENS / 8][4] = {};
    for (int step = 0; step < steps; step++) {
        finish_copies();
        sync();
        if (step + 1 < steps) fetch_inputs(step + 1);
        if (rows <= 0) continue;
        int col = 128 * step / SPAN * SPAN;
        u32 w[2][16];
        staged.unpack(w, col, step - col / 128, a.cols - col, t.shared);
        sync_warp();
        if (step + 1 < steps && 128 * (step + 1) % SPAN == 0) fetch_weights(col + SPAN);
        // Two token tiles under one test, so that their chains of mma overlap.
        UNROLL for (int n = 0; n < TOKENS / 8; n += 2)
            if (8 * n < tokens)
                UNROLL for (int i = n; i < n + 2; i++)
                    multiply(sum[i], w, x[step & 1][8 * i + lane() / 4], lane() / 4, true);
    }
    UNROLL for (int n = 0; n < TOKENS / 8; n++)
        UNROLL for (int i = 0; i < 4; i++) {
            int token = 8 * n + lane() % 4 * 2 + i % 2, r = lane() / 4 + i / 2 * 8;
            if (token < job.count && r < rows) a.y[outputs[token]][row + r] = sum[n][i];
        }
}
