// What attention and the indexer share on tensor cores: queries and cached keys as halves, and the join of splits.
//
// A *query* is one head of one token. Registers follow the layout of mma(): lane (g, t) holds queries g and g + 8 of
// each 16, and of every 8 keys it holds numbers 2t and 2t + 1.
#pragma once

FN uint4 eight_halves(Vec4 low, Vec4 high) {
    return {pack_half2(low.v[0], low.v[1]), pack_half2(low.v[2], low.v[3]), pack_half2(high.v[0], high.v[1]),
            pack_half2(high.v[2], high.v[3])};
}

// Values i to i + 7 of a cached token, where i is a multiple of 8.
template <class KV>
FN uint4 eight_halves(KvEntry<KV> cached, int i) {
    if constexpr (KvEntry<KV>::BYTES) {
        // With 0x64 above it, a byte b is the half 1024 + b. The bytes get 128 added first, to make them unsigned.
        constexpr u32 HIGH_BYTES = 0x64646464;
        constexpr u32 BIAS = 0x64806480;  // 1024 + 128, twice
        u64 bytes = *(const u64*)(cached.at + i) ^ 0x8080808080808080ull;
        u32 scale_twice = cached.scales[i / 32].raw * 0x10001u;
        u32 pairs[4];
        UNROLL for (int j = 0; j < 4; j++) {
            u32 biased = byte_perm(bytes >> j / 2 * 32, HIGH_BYTES, j % 2 ? 0x4342 : 0x4140);
            pairs[j] = dequant_half2(biased, BIAS, scale_twice, 0);
        }
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    } else {
        return *(const uint4*)(cached.at + 2 * i);
    }
}

// Adds the dot products of rows g (`top`) and g + 8 (`bottom`) with `columns`, over the 32 values that the four lanes
// of g hold. Any order of those values will do, as long as both operands have the same.
FN void mma32(float (&sum)[4], uint4 top, uint4 bottom, uint4 columns) {
    mma(sum, top.x, bottom.x, top.y, bottom.y, columns.x, columns.y);
    mma(sum, top.z, bottom.z, top.w, bottom.w, columns.z, columns.w);
}

// What one head's output is divided by: the sum of its weights, and the inverse of its gate if it has one.
FN float output_divisor(float total, const float* gate) { return gate ? total * (1 + fast_exp(-*gate)) : total; }

// attend_join for long steps, which have many rows and at most 32 splits. A warp takes a head, and its lane s the
// weight of split s. The grid is (groups of heads, rows).
FN void attend_join_warps(const Attend& a, Team team) {
    int row = team.y;
    int head = team.x * warps() + warp();
    if (row >= *a.batch.size || head >= a.heads) return;
    i64 first_part = ((i64)row * a.heads + head) * a.splits;
    float2 stats = lane() < a.splits ? ((const float2*)a.stats)[first_part + lane()] : float2{-HUGE_FLOAT, 0};
    float top = warp_reduce(stats.x, Max{});
    float weight = fast_exp(stats.x - top);
    float total = warp_reduce(weight * stats.y, Add{}) + sink_weight(a, head, top);
    int used = warp_reduce_max(stats.y != 0 ? lane() + 1 : 0);  // The later splits had no keys, and wrote no values.
    for (int i = 2 * lane(); i < a.value_dim; i += 64) {
        float2 sum = {0, 0};
        for (int split = 0; split < used; split++) {
            float2 part = *(const float2*)(a.partial + (first_part + split) * a.value_dim + i);
            float share = __shfl_sync(~0u, weight, split);
            sum = {sum.x + share * part.x, sum.y + share * part.y};
        }
        const float* gate = a.gate.data ? a.gate[row] + head * a.gate_step + i : nullptr;
        float2* target = (float2*)(a.out[row] + head * a.value_dim + i);
        *target = {__fdividef(sum.x, output_divisor(total, gate)),
                   __fdividef(sum.y, output_divisor(total, gate ? gate + 1 : gate))};
    }
}
