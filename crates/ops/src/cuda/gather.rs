//! Weighted gathers and scatters of rows by float32 indices.

use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::DType;
use smallvec::SmallVec;

use super::divisor::Divisor;
use super::launch::{BLOCK_SIZE, are_vector_aligned, get_lane_count};
use super::stream::CudaStream;
use crate::tensor::operands::{InPlace, with_contiguous};
use crate::tensor::{Contiguous, Temporary, View, fill_f32};

static KERNELS: KernelSource = kernel_source!("gather.cu");

/// A kernel's entry names, indexed by whether its index has 32 bits.
macro_rules! entry_names {
    ($kernel:literal, $parameters:literal) => {
        [
            concat!($kernel, "<u64, ", $parameters, ">"),
            concat!($kernel, "<unsigned, ", $parameters, ">"),
        ]
    };
}

// Each of the next five is indexed by whether the kernel is vectorized.
const PACKS_PER_THREAD: [usize; 2] = [4, 2];
const GATHER_ENTRIES: [[&str; 2]; 2] =
    [entry_names!("gather_rows", "1, 4, ByRow"), entry_names!("gather_rows", "4, 2, ByRow")];
const COLLECT_ENTRIES: [[&str; 2]; 2] =
    [entry_names!("collect_rows", "1, 4, false"), entry_names!("collect_rows", "4, 2, false")];
const SPREAD_ENTRIES: [[&str; 2]; 2] =
    [entry_names!("collect_rows", "1, 4, true"), entry_names!("collect_rows", "4, 2, true")];
const DOT_ENTRIES: [&str; 2] = ["dot_rows<1>", "dot_rows<4>"];

const AXIS_GATHER_ENTRIES: [&str; 2] = entry_names!("gather_rows", "1, 4, AlongAxis");
const ROW_LINK_ENTRIES: [&str; 2] = entry_names!("link_rows", "ByRow");
const AXIS_LINK_ENTRIES: [&str; 2] = entry_names!("link_rows", "AlongAxis");

/// Indexed by whether the kernel sums.
const TILE_ENTRIES: [&str; 2] = ["scatter_tiles<false>", "scatter_tiles<true>"];
const TILES_PER_BLOCK: usize = 4;
/// A tile has as many planes as fit in the target length, or one plane.
const TARGET_TILE_LEN: usize = 256;
const MAX_TILE_LEN: usize = 2048;

const MAX_ROUTES: usize = 2;
/// One block clears up to this many links itself, which saves a launch.
const MAX_LINKS_FOR_ONE_BLOCK: usize = 4096;

/// Selects a row of a table for each row of a list. Each array has one float32 value for each.
#[derive(Clone, Copy)]
pub struct Route<'a> {
    pub major: &'a View<'a>,
    /// `None` stands for zeros.
    pub minor: Option<&'a View<'a>>,
    /// `None` stands for ones.
    pub weights: Option<&'a View<'a>>,
}

/// How a route selects. An index out of range selects nothing, and sets the bad-index flag.
#[derive(Clone, Copy)]
pub enum Addressing {
    /// The table has the shape `(major_len, minor_len, width)`. With `can_drop`, a negative major
    /// index or a minor index from `minor_len` on does not set the flag.
    ByRow { major_len: usize, minor_len: usize, width: usize, can_drop: bool },
    /// A row is one element. The list has the shape `(outer_len, len, inner_len)`, and the table
    /// `(outer_len, major_len, inner_len)`.
    AlongAxis { outer_len: usize, len: usize, major_len: usize, inner_len: usize },
}

/// What a scatter writes to a row of the table. The rows of a second route come after the first's.
#[derive(Clone, Copy, PartialEq)]
pub enum ScatterMode {
    /// The sum of the rows that select it.
    Sum,
    /// The last row that selects it, or zeros.
    Replace,
    /// The last row that selects it, if there is one.
    Update,
}

/// One or two routes between the rows of a list and those of a table.
pub struct RowMap<'a> {
    pub routes: &'a [Route<'a>],
    pub addressing: Addressing,
}

#[repr(C)]
#[derive(Default)]
struct RowMapArgs {
    output: usize,
    input: usize,
    bad_index_flag: usize,
    /// `major`, `minor` and `weights`.
    routes: [[usize; 3]; MAX_ROUTES],
    row_count: usize,
    table_row_count: usize,
    major_len: usize,
    minor_len: usize,
    width: Divisor,
    inner_len: Divisor,
    plane_len: Divisor,
    route_count: u32,
    can_drop: u32,
}

#[repr(C)]
#[derive(Default)]
struct ScatterArgs {
    map: RowMapArgs,
    links: usize,
    link_count: usize,
    sums_repeats: u32,
    keeps_other_rows: u32,
}

#[repr(C)]
struct TileArgs {
    map: RowMapArgs,
    list_len: u32,
    table_len: u32,
}

#[repr(C)]
struct DotArgs {
    map: RowMapArgs,
    rows: usize,
    lane_shift: u32,
}

impl RowMap<'_> {
    /// Sets each of `rows` to the weighted sum of the rows of `table` that its routes select.
    pub fn gather_rows(&self, table: &View, rows: &View, cuda: CudaStream) -> Result<()> {
        self.assert_sizes(rows, table);
        let is_32_bit = fits_32_bits(rows, table);
        self.with_arguments(rows, table, cuda, |mut args| {
            let is_vectorized = self.plan_width(&mut args, 0);
            let entries = match self.addressing {
                Addressing::ByRow { .. } => GATHER_ENTRIES[usize::from(is_vectorized)],
                Addressing::AlongAxis { .. } => AXIS_GATHER_ENTRIES,
            };
            let config = plan_tiles(rows.element_count(), is_vectorized);
            // SAFETY: the arrays are contiguous with the asserted sizes, the output is disjoint,
            // and the kernel checks each index.
            unsafe { KERNELS.launch(entries[usize::from(is_32_bit)], cuda.stream, config, &args) }
        })
    }

    /// Writes `rows`, times their weights, to the rows of `table` that their routes select.
    pub fn scatter_rows(
        &self,
        rows: &View,
        table: &View,
        mode: ScatterMode,
        cuda: CudaStream,
    ) -> Result<()> {
        self.assert_sizes(rows, table);
        self.with_arguments(table, rows, cuda, |map| {
            let sums_repeats = mode == ScatterMode::Sum;
            let Some([list_len, table_len]) = self.plan_tile(mode) else {
                let args = ScatterArgs {
                    map,
                    sums_repeats: sums_repeats.into(),
                    keeps_other_rows: (mode == ScatterMode::Update).into(),
                    ..ScatterArgs::default()
                };
                return self.scatter_by_links(args, fits_32_bits(rows, table), cuda.stream);
            };
            let config = LaunchConfig {
                blocks: [rows.element_count().div_ceil(TILES_PER_BLOCK * list_len) as u32, 1, 1],
                threads: [32, TILES_PER_BLOCK as u32, 1],
                shared_bytes: (TILES_PER_BLOCK * table_len * size_of::<f32>()) as u32,
            };
            let args = TileArgs { map, list_len: list_len as u32, table_len: table_len as u32 };
            let entry = TILE_ENTRIES[usize::from(sums_repeats)];
            // SAFETY: the arrays are contiguous with the asserted sizes, the output is disjoint,
            // the shared memory holds the tiles, and the kernel checks each index.
            unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
        })
    }

    /// Returns the elements of the list and of the table in a tile, if `scatter_tiles` applies.
    fn plan_tile(&self, mode: ScatterMode) -> Option<[usize; 2]> {
        let (
            Addressing::AlongAxis { len, major_len, inner_len, .. },
            [Route { weights: None, .. }],
            ScatterMode::Sum | ScatterMode::Update,
        ) = (self.addressing, self.routes, mode)
        else {
            return None;
        };
        let plane_len = len.max(major_len) * inner_len;
        let plane_count = (TARGET_TILE_LEN / plane_len).max(1);
        (len > 0 && plane_len <= MAX_TILE_LEN)
            .then(|| [len, major_len].map(|len| plane_count * len * inner_len))
    }

    /// `args` is as [`Self::with_arguments`] gives it, and lacks the links.
    fn scatter_by_links(
        &self,
        mut args: ScatterArgs,
        is_32_bit: bool,
        stream: Stream,
    ) -> Result<()> {
        let is_vectorized = self.plan_width(&mut args.map, 0);
        let (row_count, [table_row_count, width]) = (self.get_row_count(), self.get_table_shape());
        let source_count = self.routes.len() * row_count;
        args.link_count = table_row_count + args.sums_repeats as usize * source_count;
        let words_per_link = if is_32_bit { 1 } else { 2 };
        let links = Temporary::new(DType::F32, &[args.link_count, words_per_link], stream)?;
        args.links = links.view().address();
        let mut link_config = LaunchConfig::for_items(1);
        if args.link_count.max(source_count * 4) > MAX_LINKS_FOR_ONE_BLOCK {
            fill_f32(links.view(), 0.0, Some(stream))?;
            link_config = LaunchConfig::for_items(row_count.max(2 * BLOCK_SIZE));
        }
        let link_entries = match self.addressing {
            Addressing::ByRow { .. } => ROW_LINK_ENTRIES,
            Addressing::AlongAxis { .. } => AXIS_LINK_ENTRIES,
        };
        let entries = match (self.addressing, self.routes.len()) {
            (Addressing::ByRow { .. }, MAX_ROUTES) => SPREAD_ENTRIES,
            _ => COLLECT_ENTRIES,
        };
        let entry = entries[usize::from(is_vectorized)][usize::from(is_32_bit)];
        let config = plan_tiles(table_row_count * width, is_vectorized);
        // SAFETY: the arrays are contiguous with the asserted sizes, and the output is disjoint.
        // The first kernel checks each index, and the second follows only the links that it wrote.
        unsafe {
            KERNELS.launch(link_entries[usize::from(is_32_bit)], stream, link_config, &args)?;
            KERNELS.launch(entry, stream, config, &args)
        }
    }

    /// Computes the dot product of each of `rows` with its row of `table`, by the first route.
    pub fn dot_rows(&self, rows: &View, table: &View, dots: &View, cuda: CudaStream) -> Result<()> {
        self.assert_sizes(rows, table);
        let Addressing::ByRow { width, .. } = self.addressing else { unreachable!() };
        assert_eq!(dots.element_count(), self.get_row_count());
        if width == 0 {
            return fill_f32(dots, 0.0, Some(cuda.stream));
        }
        let staged_rows = stage_input(rows, dots, cuda)?;
        self.with_arguments(dots, table, cuda, |mut map| {
            let rows = staged_rows.address();
            let is_vectorized = self.plan_width(&mut map, rows);
            let lane_count = get_lane_count(width >> (2 * u32::from(is_vectorized)), 4).min(32);
            let config = LaunchConfig::for_items(map.row_count * lane_count);
            let args = DotArgs { map, rows, lane_shift: lane_count.ilog2() };
            let entry = DOT_ENTRIES[usize::from(is_vectorized)];
            // SAFETY: the arrays are contiguous with the asserted sizes, the output is disjoint,
            // and the kernel checks each index.
            unsafe { KERNELS.launch(entry, cuda.stream, config, &args) }
        })
    }

    fn get_row_count(&self) -> usize {
        self.routes[0].major.element_count()
    }

    /// Returns the table's number of rows, and their width.
    fn get_table_shape(&self) -> [usize; 2] {
        match self.addressing {
            Addressing::ByRow { major_len, minor_len, width, .. } => [major_len * minor_len, width],
            Addressing::AlongAxis { outer_len, major_len, inner_len, .. } => {
                [outer_len * major_len * inner_len, 1]
            }
        }
    }

    fn assert_sizes(&self, rows: &View, table: &View) {
        let (row_count, [table_row_count, width]) = (self.get_row_count(), self.get_table_shape());
        let arrays = self.routes.iter().flat_map(Route::get_arrays);
        assert!(arrays.flatten().all(|array| array.element_count() == row_count));
        assert_eq!(rows.element_count(), row_count * width);
        assert_eq!(table.element_count(), table_row_count * width);
        if let Addressing::AlongAxis { outer_len, len, inner_len, .. } = self.addressing {
            assert_eq!(row_count, outer_len * len * inner_len);
        }
    }

    /// Unless `output` is empty, calls `launch` with the arguments for contiguous arrays, which
    /// lack only the width.
    fn with_arguments(
        &self,
        output: &View,
        input: &View,
        cuda: CudaStream,
        launch: impl FnOnce(RowMapArgs) -> Result<()>,
    ) -> Result<()> {
        if output.element_count() == 0 {
            return Ok(());
        }
        let mut args = RowMapArgs {
            bad_index_flag: cuda.get_bad_index_flag()?,
            row_count: self.get_row_count(),
            table_row_count: self.get_table_shape()[0],
            route_count: self.routes.len() as u32,
            ..RowMapArgs::default()
        };
        match self.addressing {
            Addressing::ByRow { major_len, minor_len, can_drop, .. } => {
                (args.major_len, args.minor_len) = (major_len, minor_len);
                args.can_drop = can_drop.into();
            }
            Addressing::AlongAxis { len, major_len, inner_len, .. } => {
                args.major_len = major_len;
                args.inner_len = Divisor::new(inner_len);
                args.plane_len = Divisor::new(len.max(1) * inner_len);
            }
        }
        let mut staged_arrays = SmallVec::<[_; 3 * MAX_ROUTES]>::new();
        for (index, route) in self.routes.iter().enumerate() {
            for (address, array) in args.routes[index].iter_mut().zip(route.get_arrays()) {
                let Some(array) = array else { continue };
                let staged = stage_input(array, output, cuda)?;
                *address = staged.address();
                staged_arrays.push(staged);
            }
        }
        let stream = Some(cuda.stream);
        with_contiguous([output], [input], InPlace::Unsupported, stream, |[output], [input]| {
            (args.output, args.input) = (output, input);
            launch(args)
        })
    }

    /// Sets the width in packs, and returns whether a pack has four elements.
    fn plan_width(&self, args: &mut RowMapArgs, other_address: usize) -> bool {
        let [_, width] = self.get_table_shape();
        let is_vectorized = width.is_multiple_of(4)
            && are_vector_aligned(&[args.output, args.input, other_address]);
        args.width = Divisor::new(if is_vectorized { width / 4 } else { width });
        is_vectorized
    }
}

impl<'a> Route<'a> {
    fn get_arrays(&self) -> [Option<&'a View<'a>>; 3] {
        [Some(self.major), self.minor, self.weights]
    }
}

fn stage_input<'a>(input: &'a View, output: &View, cuda: CudaStream) -> Result<Contiguous<'a>> {
    input.ensure_dtype(DType::F32)?;
    Contiguous::for_input(input, Some(cuda.stream), input.overlaps(output))
}

fn fits_32_bits(a: &View, b: &View) -> bool {
    a.element_count().max(b.element_count()) < 1 << 30
}

fn plan_tiles(element_count: usize, is_vectorized: bool) -> LaunchConfig {
    let pack_count = if is_vectorized { element_count / 4 } else { element_count };
    LaunchConfig::for_items(pack_count.div_ceil(PACKS_PER_THREAD[usize::from(is_vectorized)]))
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    let link_entries = [ROW_LINK_ENTRIES, AXIS_LINK_ENTRIES];
    let groups = [
        GATHER_ENTRIES,
        COLLECT_ENTRIES,
        SPREAD_ENTRIES,
        link_entries,
        [AXIS_GATHER_ENTRIES, DOT_ENTRIES],
    ];
    KERNELS.assert_compiles(groups.concat().concat().into_iter().chain(TILE_ENTRIES));
}
