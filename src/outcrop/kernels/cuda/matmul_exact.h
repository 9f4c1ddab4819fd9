// A matmul with float weights in full precision, for rows of any length. It serves F32 weights in short steps, such as
// a router's, and rows that are not whole groups.
#pragma once

FN float activated_input(const Matmul& a, const float* x, int col) {
    float value = x[col];
    if (a.swiglu) return silu(value) * x[a.cols + col];
    return a.silu_gain ? silu(value * a.silu_gain) : value;
}

// A block takes 8 rows, and a warp one row and token at a time. An expert's job may be longer than SMALL_JOB.
template <class F>
FN void matmul_exact(const Matmul& a, Team t) {
    constexpr int BLOCK_ROWS = 8;
    Job job = job_of(a, t.y, SMALL_JOB);
    int first_row = BLOCK_ROWS * t.x;
    int rows = min(BLOCK_ROWS, a.rows - first_row);
    if (job.count <= 0) return;
    pull_rows(job, (i64)first_row * a.cols * F::SIZE, (i64)rows * a.cols * F::SIZE);
    WARPS(item, rows * job.count) {
        int row = first_row + item % rows;
        int out = output_row(a, job, item / rows);
        const F* weights = (const F*)job.weights + (i64)row * a.cols;
        const float* x = a.x[out / a.pairs_per_row];
        float sum = warp_sum(a.cols, [&](int col) { return weights[col].get() * activated_input(a, x, col); });
        if (lane() == 0) a.y[out][row] = sum;
    }
}
