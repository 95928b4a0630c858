// The elementwise hashes and pruning. Each `divisor` is positive.

__device__ void id_remainder(int &y, int id, int divisor) { y = id % divisor; }
__device__ void id_quotient(int &y, int id, int divisor) { y = id / divisor; }
__device__ void complement_remainder(int &y, int id, int divisor) {
    y = id < 0 ? ~id % divisor : ~id;
}

__device__ void prune(float &x, float threshold) { x = fabsf(x) < threshold ? 0 : x; }
__device__ void prune_with_mask(float &x, int &mask, float threshold) {
    mask = !(fabsf(x) < threshold);
    prune(x, threshold);
}
__device__ void multiply_in_place(float &x, float factor) { x *= factor; }
