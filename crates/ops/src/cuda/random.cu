// Counter-based random numbers. cpu/random.rs generates the same ones.

// Mirrors the struct in cpu/random.rs.
struct Seed {
    u64 key, sequence_number;
};

// Returns the low and the high word in one instruction. With a shift, the compiler would keep the
// words in 64 bits, and need a second one.
__device__ inline uint2 multiply_wide(unsigned a, unsigned b) {
    const double product = __longlong_as_double(u64(a) * b);
    return make_uint2(__double2loint(product), __double2hiint(product));
}

// Philox4x32-10 (Salmon et al., 2011).
__device__ inline Pack<4, unsigned> run_philox(Seed seed, u64 block_index, unsigned attempt) {
    const u64 sequence = seed.sequence_number;
    const u64 low_half = block_index | sequence << 48, high_half = attempt | sequence >> 16 << 16;
    unsigned counter[4] = {unsigned(low_half), unsigned(low_half >> 32), unsigned(high_half),
                           unsigned(high_half >> 32)};
    unsigned key0 = seed.key, key1 = seed.key >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
        const uint2 low = multiply_wide(0xD2511F53u, counter[0]);
        const uint2 high = multiply_wide(0xCD9E8D57u, counter[2]);
        counter[0] = high.y ^ counter[1] ^ key0;
        counter[2] = low.y ^ counter[3] ^ key1;
        counter[1] = high.x;
        counter[3] = low.x;
    }
    Pack<4, unsigned> bits;
    for (int j = 0; j < 4; j++) bits.values[j] = counter[j];
    return bits;
}

// Four consecutive elements share a block of random numbers, and `lane` selects one of them.
struct RngState {
    Seed seed;
    u64 block_index;
    Pack<4, unsigned> first_attempt;  // the compiler removes it where no formula reads it
    int lane = 0;

    __device__ RngState(Seed seed, u64 block_index)
        : seed(seed), block_index(block_index), first_attempt(run_philox(seed, block_index, 0)) {}

    __device__ RngState select_lane(int index) const {
        RngState state = *this;
        state.lane = index;
        return state;
    }
};

__device__ inline Pack<4, unsigned> generate_bits(RngState rng, unsigned attempt) {
    return attempt == 0 ? rng.first_attempt : run_philox(rng.seed, rng.block_index, attempt);
}

// Four samples of the open interval (0, 1).
__device__ inline Pack<4> generate_uniform_block(RngState rng, unsigned attempt) {
    const Pack<4, unsigned> bits = generate_bits(rng, attempt);
    Pack<4> samples;
    // This equals (bits >> 8 | 1) * 2^-24, in half the instructions.
    for (int j = 0; j < 4; j++)
        samples.values[j] = __uint_as_float((bits.values[j] >> 9) + 0x3f800000u) - 0x1.fffffep-1f;
    return samples;
}

__device__ inline float sample_uniform(RngState rng, unsigned attempt = 0) {
    return generate_uniform_block(rng, attempt).values[rng.lane];
}

// The Box-Muller transform: two adjacent lanes share a radius and an angle.
__device__ inline float sample_normal(RngState rng, unsigned attempt) {
    const Pack<4> samples = generate_uniform_block(rng, attempt);
    const int pair = rng.lane & 2;
    float sine, cosine;
    sincospif(2 * samples.values[pair + 1], &sine, &cosine);
    return sqrtf(-2 * logf(samples.values[pair])) * (rng.lane & 1 ? sine : cosine);
}
