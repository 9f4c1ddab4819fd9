// Matmuls of a large quantised matrix for up to N = 4 tokens, on the ordinary cores.
//
// As in gemv.h, a thread keeps one group of the inputs in registers, here of each token. So a group of weights is
// decoded once for all of them. There is one block for each processor, since preparing the inputs takes as long as
// several rows.
//
// In a pass, the block takes as many rows as give each thread one group. A warp's 32 groups are then one run of bytes,
// its slice. Each warp fetches its own slices and waits for no other, so some compute while others wait for memory.
// The warps meet only after a round of many passes, to add up each row's partial sums.
//
// Shared memory holds the codebook, two stages of slices for each warp, and the staged inputs. The partial sums then
// take the place of those.
#pragma once

// One warp's slices, on their way through its two stages.
template <class F>
struct SliceStream {
    static constexpr int PASSES = STREAM_STAGE_PASSES;
    static constexpr int SLICE_BYTES = 32 * GROUP / F::BLOCK * F::SIZE;
    static constexpr bool IS_ALIGNED = STREAM_SUM_LANES * GROUP / F::BLOCK * F::SIZE % 16 == 0;
    static constexpr int PITCH = (SLICE_BYTES + STAGING_SLACK + 15) / 16 * 16;
    static constexpr int WARP_BYTES = 2 * PASSES * PITCH;

    u8* stages;
    const u8* next;  // The first slice that has not been asked for.
    int bytes_left;  // From there to the end of the block's rows.
    int pass_bytes;
    int stage = 0;

    static FN u32 misalignment(const u8* slice) { return IS_ALIGNED ? 0 : (u32)(u64)slice % 16; }
    FN u8* place(int pass) const { return stages + (stage * PASSES + pass) * PITCH; }

    // Asks for the current stage's next slices, and turns to the other stage. Copies must be aligned, so a slice keeps
    // its offset from a multiple of 16.
    FN void fetch() {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            int skipped = misalignment(next);
            int bytes = bytes_left > 0 ? skipped + min(bytes_left, SLICE_BYTES) : 0;
            UNROLL for (int first = 0; first < SLICE_BYTES + (IS_ALIGNED ? 0 : 15); first += 32 * 16) {
                int at = first + 16 * lane();
                if (at < bytes) copy_async(place(pass) + at, next - skipped + at);
            }
            next += pass_bytes;
            bytes_left -= pass_bytes;
        }
        commit_copies();
        stage ^= 1;
    }

    // One of the current stage's slices. Past the end of the block's rows it is rubbish, whose sums are never used.
    FN const u8* slice(int pass) const { return place(pass) + misalignment(next - (2 * PASSES - pass) * pass_bytes); }
};

// A round's partial sums, as [row, token, run of STREAM_SUM_LANES groups].
template <int N>
struct PartialSums {
    float* sums;
    int runs;

    FN float* of(int row, int token) const { return sums + (row * N + token) * dots_pitch(runs); }

    FN void add_up(const Matmul& a, int first_row, int rows, int tokens) const {
        FEW(i, rows * N) {
            const float* own = of(i / N, i % N);
            float sum = 0;
            UNROLL_BY(4) for (int run = 0; run < runs; run++)
                sum += own[run];
            if (i % N < tokens) a.y[i % N][first_row + i / N] = sum;
        }
    }
};

template <class F, int N>
FN void gemv_stream(const Matmul& a, Team t) {
    using Stream = SliceStream<F>;
    constexpr int TWINS = STREAM_SUM_LANES / N;  // Lanes that are left with the same partial sum.
    bool must_wait = start_matmul(a);
    int groups = (u32)a.cols / GROUP;
    int row_bytes = bytes_of<F>((u32)a.cols);
    int pass_rows = quotient(team_size(), groups);
    int first_row = t.x * a.gemv.block_rows;
    int end_row = min(first_row + a.gemv.block_rows, a.rows);
    u8* codebook = t.shared;
    u8* stages = codebook + F::CODEBOOK_BYTES;
    u8* staged = stages + warps() * Stream::WARP_BYTES;

    int own_start = warp() * Stream::SLICE_BYTES;
    Stream stream{stages + warp() * Stream::WARP_BYTES, (const u8*)a.weights + (i64)first_row * row_bytes + own_start,
                  (end_row - first_row) * row_bytes - own_start, pass_rows * row_bytes};
    fetch_codebook<F>(a, codebook);
    stream.fetch();
    stream.fetch();
    int tokens = __ldcg(a.size);
    if (tokens <= 0) {
        wait_copies();
        return end_matmul(a, t, must_wait);
    }
    if (must_wait) await_inputs();

    int own_row = quotient(team_rank(), groups);
    int g = team_rank() - own_row * groups;
    const float* input_rows[N];
    UNROLL for (int n = 0; n < N; n++)
        input_rows[n] = a.x[n < tokens ? n : 0];
    stage_in_int8(a, input_rows, staged);
    wait_older_copies();  // These include the thread's part of the codebook.
    sync_team();
    InputGroup<F> x[N];
    UNROLL for (int n = 0; n < N; n++)
        x[n].take(a, staged + n * a.gemv.input_bytes, g);

    PartialSums<N> partial{(float*)staged, groups / STREAM_SUM_LANES};
    bool stores = own_row < pass_rows && lane() % TWINS == 0;  // The threads past the pass's last row only stand by.
    UNROLL_BY(1) for (int row = first_row; row < end_row; row += a.gemv.round_rows) {
        int rows = min(a.gemv.round_rows, end_row - row);
        sync_team();  // Every warp is done with the staged inputs, or with the last round's sums.
        UNROLL_BY(1) for (int r = 0; r < rows; r += Stream::PASSES * pass_rows) {
            wait_older_copies();
            sync_warp();
            UNROLL for (int pass = 0; pass < Stream::PASSES; pass++) {
                Group<F> weights(stream.slice(pass), lane(), codebook);
                float dots[N];
                UNROLL for (int n = 0; n < N; n++)
                    dots[n] = x[n].dot(weights);
                float sum = sum_each<STREAM_SUM_LANES>(dots);
                if (stores) partial.of(r + pass * pass_rows + own_row, lane() / TWINS % N)[g / STREAM_SUM_LANES] = sum;
            }
            sync_warp();
            stream.fetch();
        }
        sync_team();
        partial.add_up(a, row, rows, tokens);
    }
    end_matmul(a, t, false);
}
