// The framework of the kernels that reduce over the last axis. A thread group, which is the threads
// of one threadIdx.y, processes one row at a time.

constexpr int SMALL_CACHE = 16, LARGE_CACHE = 32;  // elements for each thread
constexpr int MAX_SMALL_CACHE_THREADS = 512, MAX_THREADS = 1024;
constexpr int BATCH_LEN = 8;  // elements that a thread loads together from an uncached row

// Each kernel defines what its outputs and inputs are.
struct RowwiseArgs {
    float *outputs[3];
    float *inputs[5];
    u64 row_count, width;
    LabelPolicy label_policy;
    float epsilon;
};

// The index of a pack among a thread's registers, and in its row.
struct PackIndex {
    int in_cache;
    u64 in_row;
    bool is_padding;
};

struct Add {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A thread's part of one row. That is at most CACHE elements, which it loads once into registers.
// If CACHE is 0, it loads them again in each pass. A LARGE_CACHE group has exactly MAX_THREADS.
// It occupies a whole multiprocessor, so the time of its arithmetic adds to that of its loads.
template <int V, int CACHE> struct Row {
    static constexpr bool CACHED = CACHE > 0, IS_PADDED = CACHE == LARGE_CACHE;
    static constexpr int PACK_LEN = V, CACHED_PACKS = CACHED ? CACHE / V : 1;
    static constexpr int THREADS = CACHE == SMALL_CACHE ? MAX_SMALL_CACHE_THREADS : MAX_THREADS;
    using Value = Pack<V>;
    u64 index, width;
    bool is_active;  // false past the last row, where a thread only joins its block's barriers
    bool visits_padding;

    struct Fragment {
        Value *memory;
        Value cache[CACHED_PACKS];
        __device__ Value operator[](PackIndex i) const {
            return CACHED ? cache[i.in_cache] : i.is_padding ? Value(0) : memory[i.in_row];
        }
        __device__ void set(PackIndex i, Value value) {
            (CACHED ? cache[i.in_cache] : memory[i.in_row]) = value;
        }
    };

    template <class F> __device__ void for_each_pack(F f) const {
        const u64 pack_count = is_active ? width / V : 0;
        if constexpr (CACHED) {
            const unsigned lane_count = CACHE == LARGE_CACHE ? MAX_THREADS : blockDim.x;
            const int remaining = int(pack_count) - int(threadIdx.x);
#pragma unroll
            for (int k = 0; k < CACHED_PACKS; k++) {
                const bool is_padding = int(k * lane_count) >= remaining;
                if (visits_padding || !is_padding)
                    f(PackIndex{k, k * lane_count + threadIdx.x, is_padding});
            }
        } else {
#pragma unroll 4
            for (u64 pack = threadIdx.x; pack < pack_count; pack += blockDim.x)
                f(PackIndex{0, pack});
        }
    }

    // For an uncached row: calls `f` with a few packs at a time, padded with `padding`.
    template <class F>
    __device__ void for_each_batch(const Fragment &fragment, float padding, F f) const {
        const u64 pack_count = is_active ? width / V : 0;
        for (u64 first = threadIdx.x; first < pack_count; first += BATCH_LEN / V * blockDim.x) {
            Pack<BATCH_LEN> batch;
#pragma unroll
            for (int k = 0; k < BATCH_LEN / V; k++) {
                const u64 index = first + k * blockDim.x;
                const Value pack = index < pack_count ? fragment.memory[index] : Value(padding);
                for (int j = 0; j < V; j++) batch.values[k * V + j] = pack.values[j];
            }
            f(batch);
        }
    }

    __device__ Value *get_pointer(float *matrix) const {
        return reinterpret_cast<Value *>(matrix + index * width);
    }

    // Loads from a vector with one element for each column, or returns `fallback` if it is null.
    __device__ Value load_columns(const float *vector, PackIndex i, float fallback) const {
        return vector ? reinterpret_cast<const Value *>(vector)[i.in_row] : Value(fallback);
    }

    // Returns a row that also visits the `padding` of `load`, and so needs no branches.
    __device__ Row include_padding() const {
        return Row{index, width, is_active, IS_PADDED};
    }

    // `padding` fills the rest of a LARGE_CACHE.
    __device__ Fragment load(float *matrix, float padding = 0) const {
        Fragment fragment;
        if constexpr (CACHE == LARGE_CACHE)
            for (Value &pack : fragment.cache) pack = padding;
        fragment.memory = get_pointer(matrix);
        if constexpr (CACHED)
            for_each_pack([&](PackIndex i) { fragment.set(i, fragment.memory[i.in_row]); });
        return fragment;
    }

    // `load` for a kernel's second matrix. The registers hold only one LARGE_CACHE.
    __device__ auto load_secondary(float *matrix) const {
        if constexpr (CACHE == LARGE_CACHE) return Row<V, 0>{index, width, is_active}.load(matrix);
        else return load(matrix);
    }

    template <class F> __device__ void store(float *matrix, F f) const {
        if constexpr (CACHE == LARGE_CACHE) {
            // `f` may load from memory, and the compiler moves no load above a store or a branch.
            Value results[CACHED_PACKS];
            include_padding().for_each_pack([&](PackIndex i) { results[i.in_cache] = f(i); });
            for_each_pack(
                [&](PackIndex i) { get_pointer(matrix)[i.in_row] = results[i.in_cache]; });
        } else {
            for_each_pack([&](PackIndex i) { get_pointer(matrix)[i.in_row] = f(i); });
        }
    }

    __device__ float load_scalar(const float *vector) const {
        return is_active ? vector[index] : 0;
    }

    __device__ void store_scalar(float *vector, float value) const {
        if (vector && is_active && threadIdx.x == 0) vector[index] = value;
    }

    // Every thread of the group gets the same result.
    template <class Op> static __device__ float reduce_threads(float value, Op op) {
        __shared__ float warp_results[MAX_THREADS / 32];
        auto reduce_lanes = [&](unsigned lane_count) {
            for (unsigned half = lane_count / 2; half > 0; half /= 2)
                value = op(value, __shfl_xor_sync(~0u, value, half));
        };
        reduce_lanes(blockDim.x < 32 ? blockDim.x : 32);
        if (const unsigned warp_count = blockDim.x / 32, lane = threadIdx.x % 32; warp_count > 1) {
            float *group_results = warp_results + threadIdx.y * warp_count;
            __syncthreads();
            if (lane == 0) group_results[threadIdx.x / 32] = value;
            __syncthreads();
            value = group_results[lane & (warp_count - 1)];
            reduce_lanes(warp_count);
        }
        return value;
    }

    template <class F, class Op> __device__ float reduce(float value, F f, Op op) const {
        for_each_pack([&](PackIndex i) { value = op(value, f(i).reduce(op)); });
        return reduce_threads(value, op);
    }

    template <class F> __device__ float reduce_sum(F f) const {
        return reduce(0, f, Add());
    }

    template <class F> __device__ float reduce_mean(F f) const {
        return reduce_sum(f) / float(width);
    }

    template <class F> static __device__ void for_each_row(const RowwiseArgs &args, F f) {
        for (u64 first = u64(blockIdx.x) * blockDim.y; first < args.row_count;
             first += u64(gridDim.x) * blockDim.y)
            f(Row{first + threadIdx.y, args.width, first + threadIdx.y < args.row_count});
    }
};

#define ROWWISE_KERNEL(name)                                                                       \
    template <class R>                                                                             \
    __global__ void __launch_bounds__(R::THREADS) name(const __grid_constant__ RowwiseArgs args)
