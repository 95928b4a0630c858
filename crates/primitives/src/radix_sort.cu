// The stable radix sort of one tile, least significant digit first.

constexpr u32 DIGIT_BITS = 8, DIGIT_COUNT = 1 << DIGIT_BITS;

template <class K> __device__ u32 get_digit(K key, u32 shift) {
    return u32(key >> shift) % DIGIT_COUNT;
}

// Returns the lanes that have the same digit. The time of `__match_any_sync` grows with the number
// of distinct values.
__device__ u32 match_digit(u32 digit) {
    u32 peers = ~0u;
#pragma unroll
    for (u32 bit = 1; bit < DIGIT_COUNT; bit *= 2) {
        const u32 mask = __ballot_sync(~0u, digit & bit);
        peers &= digit & bit ? mask : ~mask;
    }
    return peers;
}

// The shared memory of a counting sort by one digit, for a block of at least 128 threads.
template <u32 BLOCK_SIZE, u32 ITEMS_PER_THREAD> struct DigitRanker {
    static constexpr u32 WARP_COUNT = BLOCK_SIZE / 32, PAIR_COUNT = DIGIT_COUNT / 2;

    // For each warp and digit: the number of its keys, and then the rank of the first.
    union {
        u16 counters[WARP_COUNT][DIGIT_COUNT];
        u32 counter_pairs[WARP_COUNT][PAIR_COUNT];
    };

    // Sets `ranks` to the indices of the warp-striped `keys` in the tile's stable order by digit.
    template <class K> __device__ void rank_keys(const K *keys, u32 shift, u32 *ranks) {
        const u32 warp = threadIdx.x / 32;
#pragma unroll
        for (u32 i = 0; i < PAIR_COUNT; i += 32) counter_pairs[warp][i + get_lane()] = 0;
        FOR_WARP_STRIPED(k, j) {
            const u32 digit = get_digit(keys[k], shift), peers = match_digit(digit);
            __syncwarp();
            ranks[k] = counters[warp][digit] + count_preceding_lanes(peers);
            __syncwarp();
            if (peers >> get_lane() == 1) counters[warp][digit] = ranks[k] + 1;
        }
        __syncthreads();
        scan_counters();
        __syncthreads();
        FOR_WARP_STRIPED(k, j) ranks[k] += counters[warp][get_digit(keys[k], shift)];
    }

    // After `rank_keys`: the number of keys with a lower digit. `digit` may be DIGIT_COUNT.
    __device__ u32 get_digit_start(u32 digit) const {
        return digit < DIGIT_COUNT ? counters[0][digit] : BLOCK_SIZE * ITEMS_PER_THREAD;
    }

  private:
    // Exclusive prefix sum by digit, then by warp. One addition serves both counters of a pair.
    __device__ void scan_counters() {
        const u32 pair = threadIdx.x;
        u32 sums = 0, total;
        if (pair < PAIR_COUNT)
            for (u32 warp = 0; warp < WARP_COUNT; warp++) sums += counter_pairs[warp][pair];
        u32 starts = scan_block((sums & 0xffff) + (sums >> 16), total);
        starts += (starts + sums) << 16;
        if (pair < PAIR_COUNT)
            for (u32 warp = 0; warp < WARP_COUNT; warp++) {
                const u32 counts = counter_pairs[warp][pair];
                counter_pairs[warp][pair] = starts;
                starts += counts;
            }
    }
};

// A tile of unsigned keys in shared memory, with the index that each had before the sort.
template <class K, u32 BLOCK_SIZE, u32 ITEMS_PER_THREAD> struct SortedTile {
    K keys[BLOCK_SIZE * ITEMS_PER_THREAD];
    u16 positions[BLOCK_SIZE * ITEMS_PER_THREAD];
    DigitRanker<BLOCK_SIZE, ITEMS_PER_THREAD> ranker;

    // Sorts `load_key(j)` for `j` below `len`, which is not 0. Skips a digit that all keys share.
    template <class F> __device__ void sort_keys(u32 len, F load_key) {
        K own_keys[ITEMS_PER_THREAD], varying_bits = 0;
        u32 own_positions[ITEMS_PER_THREAD], ranks[ITEMS_PER_THREAD];
        const K first_key = load_key(0);
        FOR_WARP_STRIPED(k, j) own_keys[k] = load_key(min(j, len - 1)), own_positions[k] = j;
        FOR_WARP_STRIPED(k, j) {
            varying_bits |= own_keys[k] ^ first_key;
            if (j >= len) own_keys[k] = ~K(0);
        }
#pragma unroll 1
        for (u32 shift = 0; shift < 8 * sizeof(K); shift += DIGIT_BITS) {
            if (shift > 0) {
                if (!__syncthreads_or(get_digit(varying_bits, shift))) continue;
                FOR_WARP_STRIPED(k, j) own_keys[k] = keys[j], own_positions[k] = positions[j];
            }
            ranker.rank_keys(own_keys, shift, ranks);
            FOR_WARP_STRIPED(k, j) {
                keys[ranks[k]] = own_keys[k];
                positions[ranks[k]] = own_positions[k];
            }
        }
        __syncthreads();
    }
};
