//! The random numbers of `cuda/random.cu` and `cuda/random_ops.cu` on the CPU, in blocks of four.

use std::f32::consts::TAU;

/// Selects a stream of random numbers. The streams of different seeds share no block.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Seed {
    pub key: u64,
    pub sequence_number: u64,
}

impl From<u64> for Seed {
    fn from(key: u64) -> Self {
        Self { key, sequence_number: 0 }
    }
}

/// Philox4x32-10 (Salmon et al., 2011).
fn compute_philox(mut key: [u32; 2], mut counter: [u32; 4]) -> [u32; 4] {
    for _ in 0..10 {
        let low = 0xD251_1F53 * u64::from(counter[0]);
        let high = 0xCD9E_8D57 * u64::from(counter[2]);
        counter = [
            (high >> 32) as u32 ^ counter[1] ^ key[0],
            high as u32,
            (low >> 32) as u32 ^ counter[3] ^ key[1],
            low as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// Samples the open interval (0, 1).
pub fn generate_uniform_block(seed: Seed, block_index: u64, attempt: u32) -> [f32; 4] {
    let split_words = |value: u64| [value as u32, (value >> 32) as u32];
    // 48 bits of the block index, all of the sequence number and 16 of the attempt.
    let sequence = seed.sequence_number;
    let halves = [block_index | sequence << 48, u64::from(attempt) | sequence >> 16 << 16];
    let counter = bytemuck::cast(halves.map(split_words));
    let key = split_words(seed.key);
    compute_philox(key, counter).map(|bits| (bits >> 8 | 1) as f32 / (1 << 24) as f32)
}

/// Samples the standard normal distribution with the Box-Muller transform.
pub fn generate_normal_block(seed: Seed, block_index: u64, attempt: u32) -> [f32; 4] {
    let samples = generate_uniform_block(seed, block_index, attempt);
    bytemuck::cast([0, 2].map(|pair| {
        let radius = (-2.0 * samples[pair].ln()).sqrt();
        let (sine, cosine) = (TAU * samples[pair + 1]).sin_cos();
        [radius * cosine, radius * sine]
    }))
}

/// Samples the standard normal distribution within [-2, 2].
pub fn generate_truncated_normal_block(seed: Seed, block_index: u64) -> [f32; 4] {
    sample_with_rejection(|attempt| {
        generate_normal_block(seed, block_index, attempt).map(|z| (z.abs() <= 2.0).then_some(z))
    })
}

/// Samples the standard normal distribution outside (-2, 2), with Marsaglia's tail method.
pub fn generate_normal_tail_block(seed: Seed, block_index: u64) -> [f32; 4] {
    sample_with_rejection(|attempt| {
        let [first, second] =
            [0, 1].map(|index| generate_uniform_block(seed, block_index, 2 * attempt + index));
        std::array::from_fn(|lane| {
            let z = (4.0 - 2.0 * first[lane].ln()).sqrt();
            let signed_sample = 2.0 * second[lane] - 1.0;
            (signed_sample.abs() * z <= 2.0).then_some(z.copysign(signed_sample))
        })
    })
}

/// Returns the first sample of each lane that `generate_block(attempt)` accepts.
fn sample_with_rejection(generate_block: impl Fn(u32) -> [Option<f32>; 4]) -> [f32; 4] {
    let (mut samples, mut attempt) = (generate_block(0), 0);
    while samples.contains(&None) {
        attempt += 1;
        let next = generate_block(attempt);
        samples = std::array::from_fn(|lane| samples[lane].or(next[lane]));
    }
    samples.map(Option::unwrap)
}

/// Calls `update` with each `values[i]` and its sample, `generate_block(i / 4)[i % 4]`.
pub fn apply_samples(
    values: &mut [f32],
    generate_block: impl Fn(u64) -> [f32; 4],
    update: impl Fn(&mut f32, f32),
) {
    for (block_index, chunk) in (0..).zip(values.chunks_mut(4)) {
        let samples = generate_block(block_index);
        chunk.iter_mut().zip(samples).for_each(|(value, sample)| update(value, sample));
    }
}

#[test]
fn philox_matches_random123_test_vectors() {
    let (zeros, ones) = (compute_philox([0; 2], [0; 4]), compute_philox([!0; 2], [!0; 4]));
    assert_eq!(zeros, [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
    assert_eq!(ones, [0x408f_276d, 0x41c8_3b0e, 0xa20b_c7c6, 0x6d54_51fd]);
}
