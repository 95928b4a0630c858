//! The parameters of the operators on segments, which are the runs of equal ids in sorted order.

/// The number of children of a node in the tree that sums a long segment. The CPU and the GPU use
/// the same tree, so their sums have the same bits.
pub const TREE_ARITY: usize = 32;
/// The top level of the tree is the first with at most this many nodes.
const MAX_TOP_NODE_COUNT: usize = 128;

/// The address of a segment table: `2 * id_count + 2` int32 values, which are the number of
/// segments, the input position of each sorted id, and `id_count + 1` segment starts.
#[derive(Clone, Copy)]
pub struct SegmentTable {
    pub address: usize,
    pub id_count: usize,
}

impl SegmentTable {
    pub fn get_len(id_count: usize) -> usize {
        2 * id_count + 2
    }

    /// Level 0 of the tree is the sorted rows.
    pub fn get_node_count(self, level: usize) -> usize {
        self.id_count / TREE_ARITY.pow(level as u32)
    }

    pub fn get_top_level(self) -> usize {
        (0..).take_while(|&level| self.get_node_count(level) > MAX_TOP_NODE_COUNT).count()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum SegmentOperation {
    /// Writes the first row of each segment, and then rows of zeros.
    SelectFirst,
    /// Writes the sum of each segment, and then rows of zeros.
    Sum,
    /// Copies the row of each segment to all of its positions.
    Expand,
}

/// The addresses of two float32 matrices with one row for each id.
#[derive(Clone, Copy)]
pub struct SegmentRows {
    pub input: usize,
    pub output: usize,
    pub width: usize,
}
