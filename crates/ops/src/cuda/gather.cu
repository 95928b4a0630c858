// Moves rows between a table and a list of rows, by float32 indices. A scatter first inverts the
// indices and then gathers, so it writes each output element once and sums in a fixed order.
// `Index` has 32 bits wherever all counts allow, because index arithmetic limits the throughput.

constexpr int MAX_ROUTES = 2;

// Each array has one value for each row of the list. `minor` and `weights` may be null.
struct Route {
    const float *major, *minor, *weights;
};

struct RowMapArgs {
    void *output;
    const void *input;
    unsigned *bad_index_flag;
    Route routes[MAX_ROUTES];
    u64 row_count, table_row_count, major_len, minor_len;
    Divisor width;  // in packs
    Divisor inner_len, plane_len;
    unsigned route_count, can_drop;
};

template <class Index> constexpr Index NO_ROW = ~Index(0);

// Returns NO_ROW for a value that is negative, NaN or too large.
template <class Index> __device__ Index to_index(float value) {
    return value >= 0 && value < float(NO_ROW<Index> / 2) ? Index(value) : NO_ROW<Index>;
}

// Each of the next two returns the table's row for a row of the list, or NO_ROW.

// The table has the shape (major_len, minor_len, width).
struct ByRow {
    template <class Index>
    __device__ static Index find_row(const RowMapArgs &args, Route route, Index row, bool &is_bad) {
        const float major_value = route.major[row];
        const float minor_value = route.minor ? route.minor[row] : 0;
        const Index major = to_index<Index>(major_value), minor = to_index<Index>(minor_value);
        const bool is_minor_valid = minor < Index(args.minor_len);
        const bool is_valid = is_minor_valid && major < Index(args.major_len);
        const bool is_dropped = major_value < 0 || (minor_value >= 0 && !is_minor_valid);
        is_bad |= !is_valid && !(args.can_drop && is_dropped);
        return is_valid ? major * Index(args.minor_len) + minor : NO_ROW<Index>;
    }
};

// The table has the shape (outer, major_len, inner_len), and the list (outer, plane_len).
struct AlongAxis {
    template <class Index>
    __device__ static Index find_row(const RowMapArgs &args, Route route, Index row, bool &is_bad) {
        return locate_row(args, route.major[row], row, is_bad);
    }

    template <class Index>
    __device__ static Index locate_row(const RowMapArgs &args, float value, Index row,
                                       bool &is_bad) {
        const Index major = to_index<Index>(value), major_len = args.major_len;
        Index in_plane = args.plane_len.divmod(row);
        const Index inner = args.inner_len.divmod(in_plane);
        is_bad |= major >= major_len;
        return major < major_len ? (row * major_len + major) * Index(args.inner_len.value) + inner
                                 : NO_ROW<Index>;
    }
};

// The ITEMS packs of one thread, a block apart. Those past the end repeat the last pack, so that
// no branch separates the loads.
template <class Index, int ITEMS> struct Items {
    Index indices[ITEMS], rows[ITEMS], columns[ITEMS];

    __device__ Items(u64 tile, u64 count, const Divisor &width) {
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            indices[k] = (Index(tile) * ITEMS + k) * blockDim.x + threadIdx.x;
            rows[k] = indices[k] < Index(count) ? indices[k] : Index(count) - 1;
            columns[k] = width.divmod(rows[k]);
        }
    }
};

#define TILE_LOOP(tile, count, items)                                                              \
    for (u64 tile = blockIdx.x; tile * blockDim.x * (items) < (count); tile += gridDim.x)

// Sets each row of the list to the weighted sum of its routes' rows of the table.
template <class Index, int V, int ITEMS, class Addressing>
__global__ void gather_rows(const __grid_constant__ RowMapArgs args) {
    await_earlier_kernels();
    const Pack<V> *table = static_cast<const Pack<V> *>(args.input);
    const u64 count = args.row_count * args.width.value;
    bool is_bad = false;
    TILE_LOOP(tile, count, ITEMS) {
        const Items<Index, ITEMS> items(tile, count, args.width);
        Pack<V> sums[ITEMS] = {};
        for (unsigned r = 0; r < args.route_count; r++) {
            const Route route = args.routes[r];
            Index sources[ITEMS];
            float weights[ITEMS];
            Pack<V> values[ITEMS];
#pragma unroll
            for (int k = 0; k < ITEMS; k++) {
                sources[k] = Addressing::find_row(args, route, items.rows[k], is_bad);
                weights[k] = route.weights ? route.weights[items.rows[k]] : 1;
            }
#pragma unroll
            for (int k = 0; k < ITEMS; k++)
                if (sources[k] != NO_ROW<Index>)
                    values[k] = table[sources[k] * Index(args.width.value) + items.columns[k]];
#pragma unroll
            for (int k = 0; k < ITEMS; k++)
                if (sources[k] != NO_ROW<Index>) sums[k] = sums[k] + values[k] * weights[k];
        }
#pragma unroll
        for (int k = 0; k < ITEMS; k++)
            if (items.indices[k] < Index(count))
                static_cast<Pack<V> *>(args.output)[items.indices[k]] = sums[k];
    }
    if (is_bad) *args.bad_index_flag = 1;
}

// A link is 1 + route * row_count + row, and 0 ends a list. `links` holds the head of each table
// row's list, and then, if `sums_repeats` is set, the successor of each link.
struct ScatterArgs {
    RowMapArgs map;
    void *links;
    u64 link_count;
    unsigned sums_repeats, keeps_other_rows;
};

// Keeps a list in descending order, however threads interleave. Of two links the larger stays, and
// the smaller moves on with all of its successors, or is dropped unless `keeps_all` is set.
template <class Index>
__device__ void insert_link(Index *head, Index *successors, Index link, bool keeps_all) {
    Index other = atomicMax(head, link);
    while (keeps_all && other != 0) {
        const Index larger = link > other ? link : other;
        link = link > other ? other : link;
        other = atomicMax(successors + (larger - 1), link);
    }
}

// Lists the sources of each row of the table. `links` is zero on entry, unless the grid has one
// block.
template <class Index, class Addressing>
__global__ void link_rows(const __grid_constant__ ScatterArgs args) {
    await_earlier_kernels();
    const RowMapArgs &map = args.map;
    Index *heads = static_cast<Index *>(args.links), *successors = heads + map.table_row_count;
    if (gridDim.x == 1) {
        GRID_STRIDE_LOOP(i, args.link_count) heads[i] = 0;
        __syncthreads();
    }
    bool is_bad = false;
    GRID_STRIDE_LOOP(row, map.row_count) {
        for (unsigned r = 0; r < map.route_count; r++) {
            const Index target = Addressing::find_row(map, map.routes[r], Index(row), is_bad);
            if (target == NO_ROW<Index>) continue;
            const Index link = 1 + r * map.row_count + row;
            insert_link(heads + target, successors, link, args.sums_repeats);
        }
    }
    if (is_bad) *map.bad_index_flag = 1;
}

// Reads each row of the list once, and writes it to each row of the table with no other source.
template <class Index, int V> __device__ void spread_rows(const ScatterArgs &args) {
    const RowMapArgs &map = args.map;
    const Index *heads = static_cast<Index *>(args.links);
    const Index *successors = heads + map.table_row_count;
    GRID_STRIDE_LOOP(i, map.row_count * map.width.value) {
        const Pack<V> value = static_cast<const Pack<V> *>(map.input)[i];
        Index row = i, targets[MAX_ROUTES];
        const Index column = map.width.divmod(row);
        float weights[MAX_ROUTES];
        bool is_bad = false;  // `link_rows` has reported it
#pragma unroll
        for (int r = 0; r < MAX_ROUTES; r++) {
            const Index link = 1 + r * Index(map.row_count) + row;
            const Index successor = args.sums_repeats ? successors[link - 1] : 0;
            const Index target = ByRow::find_row(map, map.routes[r], row, is_bad);
            const Index head = heads[target == NO_ROW<Index> ? 0 : target];
            targets[r] = head == link && successor == 0 ? target : NO_ROW<Index>;
            weights[r] = map.routes[r].weights ? map.routes[r].weights[row] : 1;
        }
#pragma unroll
        for (int r = 0; r < MAX_ROUTES; r++)
            if (targets[r] != NO_ROW<Index>)
                static_cast<Pack<V> *>(map.output)[targets[r] * Index(map.width.value) + column] =
                    value * weights[r];
    }
}

// Sets each row of the table to the weighted sum of the rows that `link_rows` has listed for it.
// With two routes that would read the list twice, so SPREADS leaves most rows to `spread_rows`.
template <class Index, int V, int ITEMS, bool SPREADS>
__global__ void collect_rows(const __grid_constant__ ScatterArgs args) {
    await_earlier_kernels();
    const RowMapArgs &map = args.map;
    const Index *heads = static_cast<Index *>(args.links);
    const Index *successors = heads + map.table_row_count;
    const Pack<V> *rows = static_cast<const Pack<V> *>(map.input);
    const u64 count = map.table_row_count * map.width.value;
    if constexpr (SPREADS) spread_rows<Index, V>(args);
    TILE_LOOP(tile, count, ITEMS) {
        const Items<Index, ITEMS> items(tile, count, map.width);
        Pack<V> sums[ITEMS] = {};
        Index links[ITEMS];
        bool is_written[ITEMS];
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            links[k] = heads[items.rows[k]];
            is_written[k] = items.indices[k] < Index(count) && (links[k] || !args.keeps_other_rows);
        }
        bool has_more = !SPREADS;
        if constexpr (SPREADS)
#pragma unroll
            for (int k = 0; k < ITEMS; k++) {
                if (links[k] && !(args.sums_repeats && successors[links[k] - 1]))
                    links[k] = 0, is_written[k] = false;
                has_more |= links[k] != 0;
            }
        while (has_more) {
            Pack<V> values[ITEMS] = {};
            float weights[ITEMS] = {};
#pragma unroll
            for (int k = 0; k < ITEMS; k++) {
                if (links[k] == 0) continue;
                const bool is_second = links[k] > Index(map.row_count);
                const Index row = links[k] - 1 - (is_second ? Index(map.row_count) : 0);
                const float *route_weights = map.routes[is_second].weights;
                values[k] = rows[row * Index(map.width.value) + items.columns[k]];
                weights[k] = route_weights ? route_weights[row] : 1;
                links[k] = args.sums_repeats ? successors[links[k] - 1] : 0;
            }
            has_more = false;
#pragma unroll
            for (int k = 0; k < ITEMS; k++) {
                sums[k] = sums[k] + values[k] * weights[k];
                has_more |= links[k] != 0;
            }
        }
#pragma unroll
        for (int k = 0; k < ITEMS; k++)
            if (is_written[k]) static_cast<Pack<V> *>(map.output)[items.indices[k]] = sums[k];
    }
}

// A tile is a number of whole planes, with these many elements in the list and in the table.
struct TileArgs {
    RowMapArgs map;
    unsigned list_len, table_len;
};

// Returns the valid lanes that have the same `slot`, and overwrites each valid slot. They agree on
// the lane whose write stays. `__match_any_sync` would take time for each distinct slot.
__device__ inline unsigned match_slots(float *slot, bool is_valid) {
    const unsigned lane = threadIdx.x;
    __syncwarp();
    if (is_valid) *slot = __uint_as_float(lane);
    __syncwarp();
    const unsigned writer = is_valid ? __float_as_uint(*slot) : lane;
    __syncwarp();
    if (__all_sync(~0u, writer == lane)) return 1u << lane;
    unsigned peers = ~0u;
#pragma unroll
    for (unsigned bit = 1; bit < 32; bit *= 2) {
        const unsigned lanes = __ballot_sync(~0u, writer & bit);
        peers &= writer & bit ? lanes : ~lanes;
    }
    return peers;
}

// A scatter for AlongAxis without atomics. Each warp applies the list of one tile in ascending
// order: to sums in shared memory if SUMS is set, and otherwise directly to the table.
template <bool SUMS> __global__ void scatter_tiles(const __grid_constant__ TileArgs args) {
    await_earlier_kernels();
    constexpr int BATCH_SIZE = 8;
    extern __shared__ float shared_slots[];
    const RowMapArgs &map = args.map;
    const u64 tile = u64(blockIdx.x) * blockDim.y + threadIdx.y;
    const u64 list_start = tile * args.list_len, table_start = tile * args.table_len;
    if (list_start >= map.row_count) return;
    const int list_len = min(u64(args.list_len), map.row_count - list_start),
              table_len = min(u64(args.table_len), map.table_row_count - table_start);
    const int lane = threadIdx.x;
    const float *indices = map.routes[0].major + list_start + lane;
    const float *input = static_cast<const float *>(map.input) + list_start + lane;
    float *table = static_cast<float *>(map.output) + table_start;
    float *slots = shared_slots + threadIdx.y * args.table_len;
    if (SUMS)
        for (int i = lane; i < table_len; i += 32) slots[i] = 0;
    bool is_bad = false;
    for (int start = 0; start < list_len; start += BATCH_SIZE * 32) {
        const int remaining = list_len - start - lane;
        float majors[BATCH_SIZE] = {}, values[BATCH_SIZE] = {};
#pragma unroll
        for (int k = 0; k < BATCH_SIZE; k++)
            if (k * 32 < remaining)
                majors[k] = (indices + start)[k * 32], values[k] = (input + start)[k * 32];
#pragma unroll
        for (int k = 0; k < BATCH_SIZE; k++) {
            const unsigned row = start + k * 32 + lane;
            const unsigned target = AlongAxis::locate_row(map, majors[k], row, is_bad);
            const bool is_valid = k * 32 < remaining && target != NO_ROW<unsigned>;
            float *slot = slots + (is_valid ? target : 0);
            __syncwarp();
            float sum = SUMS && is_valid ? *slot + values[k] : 0;
            unsigned peers = match_slots(slot, is_valid);
            if constexpr (SUMS) {
                // The first of the lanes with one target adds the values of the others.
                const bool is_first = (peers & -peers) == 1u << lane;
                for (peers &= peers - 1; __any_sync(~0u, peers); peers &= peers - 1) {
                    const float value = __shfl_sync(~0u, values[k], __ffs(peers) - 1);
                    if (peers) sum += value;
                }
                if (is_valid && is_first) *slot = sum;
            } else if (is_valid && peers >> lane == 1) {
                table[target] = values[k];
            }
        }
    }
    if (is_bad) *map.bad_index_flag = 1;
    __syncwarp();
    if (SUMS)
        for (int i = lane; i < table_len; i += 32) table[i] = slots[i];
}

// Returns the sum over an aligned group of `lane_count` lanes. The whole warp must call it.
__device__ inline float sum_lanes(float value, unsigned lane_count) {
    for (unsigned distance = lane_count / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

struct DotArgs {
    RowMapArgs map;
    const void *rows;
    unsigned lane_shift;  // 2^lane_shift lanes of a warp share a row
};

// Computes the dot product of each row of the list with its row of the table.
template <int V> __global__ void dot_rows(const __grid_constant__ DotArgs args) {
    await_earlier_kernels();
    const RowMapArgs &map = args.map;
    const u64 width = map.width.value;
    const unsigned lane_count = 1u << args.lane_shift, lane = threadIdx.x & (lane_count - 1);
    bool is_bad = false;
    GRID_STRIDE_LOOP(i, ((map.row_count << args.lane_shift) + 31) / 32 * 32) {
        const u64 row = i >> args.lane_shift;
        const u64 source =
            row < map.row_count ? ByRow::find_row(map, map.routes[0], row, is_bad) : NO_ROW<u64>;
        Pack<V> sums(0);
        if (source != NO_ROW<u64>) {
            const Pack<V> *a = static_cast<const Pack<V> *>(args.rows) + row * width,
                          *b = static_cast<const Pack<V> *>(map.input) + source * width;
#pragma unroll 4
            for (u64 column = lane; column < width; column += lane_count)
                sums = sums + Pack<V>(a[column]) * b[column];
        }
        const float lane_sum = sums.reduce([](float x, float y) { return x + y; });
        const float sum = sum_lanes(lane_sum, lane_count);
        if (lane == 0 && row < map.row_count) static_cast<float *>(map.output)[row] = sum;
    }
    if (is_bad) *map.bad_index_flag = 1;
}
