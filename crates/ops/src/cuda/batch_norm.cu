// Batch normalization and its gradient, on arrays of shape [image, channel, plane]. One pass
// computes each channel's statistics, in an order that depends only on the shape, and a second pass
// writes the output.
//
// threadIdx.x and blockIdx.x select the channel. Its packs are divided among gridDim.y splits, and
// those of a split among blockDim.y lanes.

constexpr int BLOCK_SIZE = 256;

// Sums over some elements of a channel. They are centered on `mean`, so a mean that is much larger
// than the standard deviation causes no cancellation.
struct Moments {
    float count, mean;
    float square_sum;   // of x - mean
    float dy_sum;       // only for the gradient
    float product_sum;  // of dy * (x - mean), only for the gradient
};

enum class Phase : unsigned {
    Fused,      // both passes, for one split
    Reduce,     // stores the moments of each split in `partials`
    Apply,      // merges `partials`, and writes the output
    Inference,  // writes the output for the running statistics
};

struct BatchNormArgs {
    const float *x, *dy, *scale, *bias;
    float *output;  // y or dx
    float *running_mean, *running_variance;
    float *saved_mean, *saved_inverse_stddev;  // may be null
    float *dscale, *dbias;
    Moments *partials;  // of shape [channel, split]
    u64 channel_count;
    // These count packs. The steps are those from one pack of a thread to its next.
    u64 pack_count;  // of a channel
    u64 split_len, position_step, offset_step;
    Divisor plane_len;
    float epsilon, momentum;
    Phase phase;
};

// The pairwise update of Chan, Golub and LeVeque.
__device__ inline Moments merge_moments(Moments a, Moments b) {
    const float count = a.count + b.count, delta = b.mean - a.mean;
    const float b_weight = a.count == 0 ? 1 : __fdividef(b.count, count), a_weight = 1 - b_weight;
    return {count, a.mean + delta * b_weight,
            a.square_sum + b.square_sum + (delta * a.count) * (delta * b_weight),
            a.dy_sum + b.dy_sum,
            a.product_sum + b.product_sum + delta * (b.dy_sum * a_weight - a.dy_sum * b_weight)};
}

// Returns the merged moments of a channel's lanes to each of them.
template <bool GRADIENT> __device__ Moments merge_lanes(Moments moments) {
    __shared__ Moments shared[BLOCK_SIZE];
#pragma unroll 1
    for (unsigned distance = blockDim.x; distance < 32; distance *= 2) {
        auto shuffle = [&](float value) { return __shfl_xor_sync(~0u, value, distance); };
        const Moments other{shuffle(moments.count), shuffle(moments.mean),
                            shuffle(moments.square_sum), GRADIENT ? shuffle(moments.dy_sum) : 0,
                            GRADIENT ? shuffle(moments.product_sum) : 0};
        moments = merge_moments(moments, other);
    }
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    if (thread % 32 < blockDim.x) shared[thread] = moments;
    __syncthreads();
    if (threadIdx.y == 0) {
#pragma unroll
        for (int warp = 1; warp < BLOCK_SIZE / 32; warp++)
            moments = merge_moments(moments, shared[warp * 32 + threadIdx.x]);
        shared[threadIdx.x] = moments;
    }
    __syncthreads();
    return shared[threadIdx.x];
}

// One thread's part of a channel. A pack has V elements.
template <int V, bool GRADIENT> struct ChannelLane {
    typedef Pack<V> Vector;
    // A chunk is the packs that a thread loads before it uses the first.
    static constexpr int CHUNK_LEN = V == 1 ? 8 : 4;

    const BatchNormArgs &args;
    u64 channel;
    unsigned split;

    // The blocks of the second launch run in reverse order, so they start with the elements that
    // the first launch left in the L2 cache.
    __device__ ChannelLane(const BatchNormArgs &args) : args(args) {
        const bool is_reversed = args.phase == Phase::Apply;
        channel = u64(is_reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x) * blockDim.x +
                  threadIdx.x;
        split = is_reversed ? gridDim.y - 1 - blockIdx.y : blockIdx.y;
    }

    __device__ bool is_valid() const { return channel < args.channel_count; }

    // Whether this thread writes the channel's scalar outputs.
    __device__ bool is_leader() const { return split == 0 && threadIdx.y == 0; }

    // Calls `visit(x, dy, offsets, len)` for each chunk, of whose packs the first `len` exist.
    template <class Visit> __device__ void for_each_chunk(Visit visit) const {
        const u64 first = split * args.split_len + threadIdx.y, plane_len = args.plane_len.value,
                  end = is_valid() ? min((split + 1) * args.split_len, args.pack_count) : 0;
        // `position` is the index within the plane, and `offset` that within the array.
        u64 image = first, position = args.plane_len.divmod(image);
        u64 offset = (image * args.channel_count + channel) * plane_len + position;
#pragma unroll 1
        for (i64 remaining = end - first; remaining > 0; remaining -= CHUNK_LEN * blockDim.y) {
            Vector x[CHUNK_LEN], dy[CHUNK_LEN];
            u64 offsets[CHUNK_LEN];
            int len = 0;
#pragma unroll
            for (int k = 0; k < CHUNK_LEN; k++) {
                // A pack past the end repeats the first, so that no branch separates the loads.
                const bool exists = k == 0 || k * blockDim.y < remaining;
                offsets[k] = exists ? offset : offsets[0];
                len += exists;
                x[k] = reinterpret_cast<const Vector *>(args.x)[offsets[k]];
                if (GRADIENT) dy[k] = reinterpret_cast<const Vector *>(args.dy)[offsets[k]];
                else dy[k] = 0;
                position += args.position_step, offset += args.offset_step;
                if (position >= plane_len)
                    position -= plane_len, offset += (args.channel_count - 1) * plane_len;
            }
            visit(x, dy, offsets, len);
        }
    }

    __device__ Moments reduce_packs() const {
        Moments total{};
        for_each_chunk([&](const Vector *x, const Vector *dy, const u64 *, int len) {
            // No element is more than four standard deviations from its chunk's mean, so sums that
            // are relative to one lose few bits.
            const float pivot = x[0].values[0];
            Moments chunk{float(len * V)};
            float sum = 0;
#pragma unroll
            for (int i = 0; i < CHUNK_LEN * V; i++) {
                const float difference = i / V < len ? x[i / V].values[i % V] - pivot : 0;
                const float gradient = i / V < len ? dy[i / V].values[i % V] : 0;
                sum += difference;
                chunk.square_sum += difference * difference;
                chunk.dy_sum += gradient;
                chunk.product_sum += gradient * difference;
            }
            const float shift = __fdividef(sum, chunk.count);
            chunk.mean = pivot + shift;
            chunk.square_sum -= sum * shift;
            chunk.product_sum -= chunk.dy_sum * shift;
            total = merge_moments(total, chunk);
        });
        if (!GRADIENT) total.dy_sum = total.product_sum = 0;
        return total;
    }

    // Returns whether this thread goes on to write the output, with the channel's `moments`.
    __device__ bool compute_moments(Moments &moments) const {
        Moments *partials = args.partials + channel * gridDim.y;
        moments = {};
        if (args.phase != Phase::Apply) moments = reduce_packs();
        else if (is_valid())
#pragma unroll 1
            for (unsigned index = threadIdx.y; index < gridDim.y; index += blockDim.y)
                moments = merge_moments(moments, partials[index]);
        moments = merge_lanes<GRADIENT>(moments);
        if (args.phase == Phase::Reduce && is_valid() && threadIdx.y == 0)
            partials[split] = moments;
        return args.phase != Phase::Reduce && is_valid();
    }

    template <class Formula> __device__ void write_output(Formula formula) const {
        for_each_chunk([&](const Vector *x, const Vector *dy, const u64 *offsets, int) {
#pragma unroll
            for (int k = 0; k < CHUNK_LEN; k++)
                reinterpret_cast<Vector *>(args.output)[offsets[k]] = formula(x[k], dy[k]);
        });
    }
};

template <int V>
__global__ void __launch_bounds__(BLOCK_SIZE)
    batch_norm(const __grid_constant__ BatchNormArgs args) {
    await_earlier_kernels();
    const ChannelLane<V, false> lane(args);
    const u64 channel = lane.channel;
    const bool is_training = args.phase != Phase::Inference;
    Moments moments;
    if (!(is_training ? lane.compute_moments(moments) : lane.is_valid())) return;
    const float count = args.pack_count * V;
    const float mean = is_training ? moments.mean : args.running_mean[channel];
    const float variance =
        is_training ? moments.square_sum / count : args.running_variance[channel];
    const float inverse_stddev = 1 / sqrtf(variance + args.epsilon);
    if (is_training && lane.is_leader()) {
        auto update_average = [&](float &average, float value) {
            average = (1 - args.momentum) * average + args.momentum * value;
        };
        update_average(args.running_mean[channel], mean);
        update_average(args.running_variance[channel], moments.square_sum / (count - 1));
        if (args.saved_mean) {
            args.saved_mean[channel] = mean;
            args.saved_inverse_stddev[channel] = inverse_stddev;
        }
    }
    const float factor = args.scale[channel] * inverse_stddev, bias = args.bias[channel];
    lane.write_output([&](Pack<V> x, Pack<V>) { return (x - mean) * factor + bias; });
}

template <int V>
__global__ void __launch_bounds__(BLOCK_SIZE)
    batch_norm_gradient(const __grid_constant__ BatchNormArgs args) {
    await_earlier_kernels();
    const ChannelLane<V, true> lane(args);
    Moments moments;
    if (!lane.compute_moments(moments)) return;
    const float inverse_count = 1 / float(args.pack_count * V);
    const float inverse_stddev = 1 / sqrtf(moments.square_sum * inverse_count + args.epsilon);
    const float dscale = moments.product_sum * inverse_stddev;
    if (lane.is_leader()) {
        args.dscale[lane.channel] = dscale;
        args.dbias[lane.channel] = moments.dy_sum;
    }
    const float mean_gradient = moments.dy_sum * inverse_count,
                slope = dscale * inverse_count * inverse_stddev,
                factor = args.scale[lane.channel] * inverse_stddev;
    lane.write_output([&](Pack<V> x, Pack<V> dy) {
        return (dy - mean_gradient - (x - moments.mean) * slope) * factor;
    });
}
