// In a short step, PCIe would stand idle from one layer's experts to the next one's router. So a branch of the graph
// applies the next router to this layer's input, and copies the misses that it predicts to a stage.
//
// Nothing waits for the branch. The next dispatch stops it, and uses those bytes of the stage that have arrived by
// then. A prediction changes no table, so a wrong or late one neither changes a result nor evicts an expert.
#pragma once

// Wrong pulls slow the step. So a layer's predictions are always judged, but pulled only while this share is right.
// At that share, the gain and the loss were equal on an H200.
constexpr float MIN_PRECISION = 0.45f;

FN void clear_predictions(const ClearPredictions& a, Team) {
    EACH(i, a.count * (int)(sizeof(Prediction) / sizeof(int))) ((int*)a.predictions)[i] = 0;
}

// A warp scores one expert for row y. By now a later kernel may have overwritten x, which only spoils the prediction.
template <class F>
FN void predict_routes(const Predict& a, Team t) {
    int expert = t.x * warps() + warp();
    if (t.y >= *a.size || expert >= a.experts) return;
    const F* weights = (const F*)a.router + (i64)expert * a.cols;
    float score = warp_sum(a.cols, [&](int col) { return weights[col].get() * a.x[t.y][col]; });
    if (a.logit_bias) score += a.logit_bias[expert];
    if (a.sigmoid_bias) score = sigmoid(score) + a.sigmoid_bias[expert];
    if (a.softplus_bias) score = sqrtf(softplus(score)) + a.softplus_bias[expert];
    if (lane() == 0) a.scores[t.y][expert] = score;
}

struct PredictedMiss {
    int expert, ram_frame;
};

// Lists the predicted experts that can be pulled and that VRAM lacks, with the likeliest first. Returns their number.
// Shared memory has three words for each pair.
FN int list_predicted_misses(const Predict& a, Team t, PredictedMiss* misses) {
    __shared__ int count;
    int rows = *a.size;
    int pairs = rows * a.top_k;
    int* ids = (int*)t.shared;
    int* ram_frames = ids + pairs;
    float* unused_weights = (float*)(ram_frames + pairs);
    if (a.listed) {
        FEW(pair, pairs) ids[pair] = a.listed[pair];
    } else {
        Route route = {};
        route.ids = ids;
        route.weights = unused_weights;
        route.experts = a.experts;
        route.top_k = a.top_k;
        WARPS(row, rows) choose(route, row, a.scores[row]);
    }
    int live_frames = a.tiers.live_frames(*a.cache_state);
    sync_team();
    FEW(pair, pairs) {
        bool is_sound = (u32)ids[pair] < (u32)a.experts;
        ram_frames[pair] = is_sound ? frame_to_pull(a.tiers, ids[pair], live_frames) : -1;
    }
    sync_team();
    if (team_rank() == 0) {
        count = 0;
        UNROLL_BY(1) for (int i = 0; i < pairs && count < MAX_PREDICTED; i++) {
            int pair = i % rows * a.top_k + i / rows;  // Every row's first choice comes before any second one.
            bool is_new = ram_frames[pair] >= 0;
            for (int j = 0; j < count; j++) is_new &= misses[j].expert != ids[pair];
            if (is_new) misses[count++] = {ids[pair], ram_frames[pair]};
        }
    }
    sync_team();
    return count;
}

// Other kernels of the GPU see the block's earlier stores before this one.
FN void announce(u32* flag, u32 value) {
    __threadfence();
    store_volatile(flag, value);
}

// Every block makes the same list, and the blocks take its pieces in turn. A block that is so late that it sees the
// dispatch's changes may make another list. But the dispatch has then read its progress as 0, and uses no byte.
FN void pull_predicted(const Predict& a, Team t) {
    constexpr int THREAD_BYTES = 64;  // copy_bytes() has this much in flight.
    __shared__ PredictedMiss misses[MAX_PREDICTED];
    const Tiers& tiers = a.tiers;
    Prediction& prediction = *a.out.prediction;
    bool is_trusted = team_any(team_rank() == 0 && a.cost->precision >= MIN_PRECISION);
    int count = list_predicted_misses(a, t, misses);
    if (t.x == 0 && team_rank() == 0) {
        for (int i = 0; i < count; i++) prediction.experts[i] = misses[i].expert;
        announce(&prediction.count, count);
    }
    if (!is_trusted) return;
    int expert_bytes = tiers.bytes;
    int piece_bytes = THREAD_BYTES * team_size();
    int pieces = ceil_div(expert_bytes, piece_bytes);
    int end = min(count * tiers.bytes, (i64)a.stage_bytes);
    UNROLL_BY(1) for (int piece = t.x;; piece += t.width) {
        int place = piece / pieces;
        int offset = piece % pieces * piece_bytes;
        int start = place * expert_bytes + offset;
        bool stopped = team_any(team_rank() == 0 && load_volatile(&prediction.stopped));
        if (team_rank() == 0) announce(prediction.progress + t.x, min(start, end));
        if (stopped || start >= end) return;
        const u8* source = tiers.pinned + misses[place].ram_frame * tiers.bytes;
        int bytes = min(piece_bytes, min(expert_bytes - offset, end - start));
        copy_bytes(a.out.stage + start, source + offset, bytes, 0, 1);
    }
}
