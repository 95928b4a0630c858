//! The bytes of contiguous and strided arrays, and which of them overlap.

use std::ops::Range;

use hetu_core::Result;
use hetu_core::memory::Span;
use smallvec::SmallVec;

/// A stride in bytes, and the largest index that it is multiplied by.
type Axis = (usize, usize);

/// Runs of `run_bytes` bytes at `start` plus each combination of the axes' offsets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    start: usize,
    run_bytes: usize,
    /// By decreasing stride.
    axes: SmallVec<[Axis; 2]>,
}

impl From<Span<'_>> for Region {
    fn from(span: Span) -> Self {
        Self { start: span.address(), run_bytes: span.len(), axes: SmallVec::new() }
    }
}

impl Region {
    /// The elements of a non-empty array. `strides` are in bytes, and may be zero or negative.
    pub fn new(
        address: usize,
        element_size: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let mut region = Self { start: address, run_bytes: element_size, axes: SmallVec::new() };
        let mut end = address.checked_add(element_size).filter(|_| element_size > 0);
        for (&len, &stride) in shape.iter().zip(strides) {
            let extent = len
                .checked_sub(1)
                .and_then(|max_index| max_index.checked_mul(stride.unsigned_abs()));
            let (before, after) = if stride < 0 { (extent, Some(0)) } else { (Some(0), extent) };
            end = end.zip(after).and_then(|(end, after)| end.checked_add(after));
            match before.and_then(|before| region.start.checked_sub(before)) {
                Some(start) => region.start = start,
                None => end = None,
            }
            region.axes.extend((len > 1 && stride != 0).then(|| (stride.unsigned_abs(), len - 1)));
        }
        ensure!(
            end.is_some_and(|end| end <= isize::MAX as usize / 2),
            "shape {shape:?}, strides {strides:?} and element_size {element_size} do not \
             describe a non-empty array at {address:#x}"
        );
        region.axes.sort_unstable_by(|a, b| b.cmp(a));
        Ok(region)
    }

    fn get_range(&self) -> Range<usize> {
        self.start..self.start + get_extent(&self.axes) + self.run_bytes
    }

    /// The range of offsets from `origin`, modulo `period`, that holds all of the region's bytes.
    fn project(&self, origin: usize, period: usize) -> Range<usize> {
        let inner_axes = self.axes.iter().filter(|(stride, _)| !stride.is_multiple_of(period));
        let start = (self.start - origin) % period;
        let end = start
            + inner_axes.map(|(stride, max_index)| stride * max_index).sum::<usize>()
            + self.run_bytes;
        if end <= period { start..end } else { 0..period }
    }

    /// Whether the regions have a byte in common.
    #[inline]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let (range, other_range) = (self.get_range(), other.get_range());
        range.start < other_range.end
            && other_range.start < range.end
            && self.has_common_byte(other)
    }

    /// Counting the indices of `other` down from its last byte turns this into a bounded linear
    /// Diophantine equation.
    fn has_common_byte(&self, other: &Self) -> bool {
        let Some(distance) = (other.get_range().end - 1).checked_sub(self.start) else {
            return false;
        };
        let mut axes: SmallVec<[Axis; 4]> = self.axes.iter().chain(&other.axes).copied().collect();
        axes.sort_unstable_by(|a, b| b.cmp(a));
        axes.dedup_by(|next, merged| {
            merged.1 += if next.0 == merged.0 { next.1 } else { 0 };
            next.0 == merged.0
        });
        has_solution(
            &axes,
            distance,
            self.run_bytes + other.run_bytes - 2,
            &mut MAX_SEARCH_STEPS.clone(),
        )
    }
}

/// After this many steps, regions count as overlapping. Views of one array need only a few.
const MAX_SEARCH_STEPS: usize = 1 << 20;

fn get_extent(axes: &[Axis]) -> usize {
    axes.iter().map(|(stride, max_index)| stride * max_index).sum()
}

/// Whether some combination of the axes' offsets lies in `target - slack..=target`.
fn has_solution(axes: &[Axis], target: usize, slack: usize, remaining_steps: &mut usize) -> bool {
    let Some((&(stride, max_index), inner_axes)) = axes.split_first() else {
        return target <= slack;
    };
    let divisor = inner_axes.iter().fold(stride, |divisor, axis| compute_gcd(divisor, axis.0));
    if target % divisor > slack {
        return false;
    }
    let first = target.saturating_sub(get_extent(inner_axes) + slack).div_ceil(stride);
    (first..=max_index.min(target / stride)).any(|index| {
        *remaining_steps = remaining_steps.saturating_sub(1);
        *remaining_steps == 0
            || has_solution(inner_axes, target - index * stride, slack, remaining_steps)
    })
}

fn compute_gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { compute_gcd(b, a % b) }
}

/// For each region, the others that overlap it, where at least one of the two `is_written`.
pub(crate) fn find_conflicts(regions: &[Region], is_written: &[bool]) -> Vec<Vec<usize>> {
    let mut conflicts = vec![Vec::new(); regions.len()];
    let mut ranges: Vec<_> = regions.iter().map(Region::get_range).zip(0..).collect();
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    let mut unvisited = &mut ranges[..];
    while let Some((first, _)) = unvisited.first() {
        let (origin, mut end) = (first.start, first.end);
        let is_connected = |(range, _): &&(Range<usize>, usize)| {
            let is_connected = range.start < end;
            end = end.max(range.end);
            is_connected
        };
        let cluster_len = unvisited.iter().take_while(is_connected).count();
        let cluster;
        (cluster, unvisited) = unvisited.split_at_mut(cluster_len);
        // The ranges of a matrix's columns all intersect, but their offsets within a row do not.
        if let Some(&(period, _)) =
            cluster.iter().find_map(|(_, index)| regions[*index].axes.first())
        {
            cluster
                .iter_mut()
                .for_each(|(range, index)| *range = regions[*index].project(origin, period));
            cluster.sort_unstable_by_key(|(range, _)| range.start);
        }
        visit_intersections(cluster, is_written, |a, b| {
            if regions[a].overlaps(&regions[b]) {
                conflicts[a].push(b);
                conflicts[b].push(a);
            }
        });
    }
    conflicts
}

/// Sweeps over ranges that are sorted by their start. Pairs of unwritten ranges are skipped.
fn visit_intersections(
    ranges: &[(Range<usize>, usize)],
    is_written: &[bool],
    mut visit: impl FnMut(usize, usize),
) {
    // The ends and indices of the written ranges so far, and of the others.
    let mut active: [Vec<(usize, usize)>; 2] = Default::default();
    for &(ref range, index) in ranges {
        for candidates in &mut active[..if is_written[index] { 2 } else { 1 }] {
            candidates.retain(|&(end, _)| end > range.start);
            candidates.iter().for_each(|&(_, other)| visit(index, other));
        }
        active[usize::from(!is_written[index])].push((range.end, index));
    }
}

#[test]
fn find_conflicts_matches_brute_force_byte_sets() {
    use std::collections::HashSet;
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..2000 {
        let (mut regions, mut byte_sets) = (Vec::new(), Vec::new());
        for _ in 0..6 {
            let (address, element_size) = (10_000 + random.usize(..120), random.usize(1..5));
            let shape: Vec<usize> = (0..random.usize(..4)).map(|_| random.usize(1..5)).collect();
            let choices = [-40, -7, 0, 4, 8, 12, 40, 40, 80];
            let strides: Vec<isize> =
                shape.iter().map(|_| random.choice(choices).unwrap()).collect();
            let mut bytes: HashSet<usize> = (address..address + element_size).collect();
            for (&len, &stride) in shape.iter().zip(&strides) {
                let list_axis_bytes = |&byte: &usize| {
                    (0..len as isize).map(move |index| byte.wrapping_add_signed(index * stride))
                };
                bytes = bytes.iter().flat_map(list_axis_bytes).collect();
            }
            regions.push(Region::new(address, element_size, &shape, &strides).unwrap());
            byte_sets.push(bytes);
        }
        let is_written: Vec<bool> = regions.iter().map(|_| random.bool()).collect();
        for (a, mut actual) in find_conflicts(&regions, &is_written).into_iter().enumerate() {
            let is_conflict = |&b: &usize| {
                a != b
                    && (is_written[a] || is_written[b])
                    && !byte_sets[a].is_disjoint(&byte_sets[b])
            };
            actual.sort_unstable();
            assert_eq!(
                actual,
                (0..regions.len()).filter(is_conflict).collect::<Vec<_>>(),
                "{regions:?}"
            );
        }
    }
}
