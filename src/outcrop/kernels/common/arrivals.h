// A dispatch's view of its layer's prediction (see cuda/predict.h): the misses that were predicted, and how much of
// them had crossed PCIe at one moment. Whatever arrives later is not used. It lies in shared memory.
#pragma once

struct Arrivals {
    int experts[MAX_PREDICTED];
    int count;
    int bytes;  // So much of the stage is complete.

    // Stops the prediction's pulls, and notes what they have brought. One warp calls it.
    FN void take(Prediction* prediction) {
        u32 complete = 0;
        int predicted = 0;
        if (prediction) {
            // The slowest block decides. Inverting the bits turns its progress into the highest number.
            auto inverted = [&](int block) { return ~load_acquire(prediction->progress + block); };
            complete = ~warp_max(PREDICTION_PULLERS, 0u, inverted);
            predicted = load_acquire(&prediction->count);
        }
        if (lane() != 0) return;
        if (prediction) store_volatile(&prediction->stopped, 1u);
        bytes = complete;
        count = predicted;
        UNROLL for (int i = 0; i < MAX_PREDICTED; i++)
            experts[i] = i < predicted ? load_volatile(prediction->experts + i) : -1;
    }

    // The expert's place in the stage, or -1 if it was not predicted.
    FN int place_of(int expert) const {
        int place = -1;
        UNROLL for (int i = 0; i < MAX_PREDICTED; i++) {
            if (experts[i] == expert) place = i;
        }
        return place;
    }

    // How much of the expert's start has arrived.
    FN int bytes_of(int expert, i64 expert_bytes) const {
        i64 start = place_of(expert) * expert_bytes;
        return 0 <= start && start < bytes ? min(bytes - start, expert_bytes) : 0;
    }
};
