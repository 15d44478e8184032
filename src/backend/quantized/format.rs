//! How a quantised matrix lies in its tensors.
//!
//! Both formats number the elements row after row, and give each run of them a scale of its own.

use std::fmt;

use candle_core::{DType, Result, Tensor, bail};

/// The quantiles of a normal distribution that NF4's codes stand for.
#[rustfmt::skip]
pub const NF4_VALUES: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];
/// With double quantisation, this many blocks' scales share a scale in their turn.
pub const NESTED_BLOCK_SIZE: usize = 256;
/// Every group is a multiple of this.
pub const SMALLEST_GROUP: usize = 32;
const LARGEST_NF4_BLOCK: usize = 4096;

const NF4_TABLE: &str = "weight.quant_map";
pub const NF4_STATE: &str = "weight.quant_state.bitsandbytes__nf4";

/// The form of a [`QuantizedWeight`](crate::quant::QuantizedWeight).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// MLX's: each value is `scale · code + bias`.
    Affine {
        /// The size of a code: 4 or 8.
        bits: usize,
        /// How many neighbours in a row share a scale and a bias: 32, 64 or 128.
        group_size: usize,
    },
    /// bitsandbytes' 4-bit NormalFloat: each value is one of 16 quantiles, times a scale.
    NF4 {
        /// How many neighbours share a scale.
        block_size: usize,
        /// Whether the scales are quantised too, to 8 bits.
        double_quant: bool,
    },
}

impl Format {
    pub(crate) const AFFINE_BITS: [usize; 2] = [4, 8];
    pub(crate) const AFFINE_GROUP_SIZES: [usize; 3] = [32, 64, 128];

    /// Whether a part with this name says how the others are read. Its values were taken up once, so they can't change.
    pub(crate) fn is_setting(part_name: &str) -> bool {
        [NF4_TABLE, NF4_STATE].contains(&part_name)
    }

    pub(crate) fn bits(self) -> usize {
        if let Self::Affine { bits, .. } = self { bits } else { 4 }
    }

    pub(crate) fn group_size(self) -> usize {
        let (Self::Affine { group_size: size, .. } | Self::NF4 { block_size: size, .. }) = self;
        size
    }

    /// The names of its tensors within their layer. The codes come first.
    pub(crate) fn part_names(self) -> &'static [&'static str] {
        match self {
            Self::Affine { .. } => &["weight", "scales", "biases"],
            Self::NF4 { double_quant: false, .. } => &["weight", "weight.absmax", NF4_TABLE, NF4_STATE],
            Self::NF4 { double_quant: true, .. } => {
                &["weight", "weight.absmax", NF4_TABLE, "weight.nested_absmax", "weight.nested_quant_map", NF4_STATE]
            }
        }
    }

    /// Refuses settings that the kernels lack, or that don't fit rows of this length.
    pub(crate) fn check(self, columns: usize) -> Result<()> {
        match self {
            Self::Affine { bits, .. } if !Self::AFFINE_BITS.contains(&bits) => {
                bail!("MLX's format with {bits} bits is not supported, only with 4 or 8")
            }
            Self::Affine { group_size, .. } if !Self::AFFINE_GROUP_SIZES.contains(&group_size) => {
                bail!("MLX's format has groups of 32, 64 or 128, and not of {group_size}")
            }
            Self::Affine { group_size, .. } if !columns.is_multiple_of(group_size) => {
                bail!("rows of {columns} can't be cut into groups of {group_size}")
            }
            Self::NF4 { block_size, .. }
                if !block_size.is_power_of_two() || !(SMALLEST_GROUP..=LARGEST_NF4_BLOCK).contains(&block_size) =>
            {
                bail!(
                    "NF4's blocksize is a power of two from {SMALLEST_GROUP} to {LARGEST_NF4_BLOCK}, and not {block_size}"
                )
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Affine { bits, group_size } => write!(f, "{bits} bits in groups of {group_size}"),
            Self::NF4 { block_size, double_quant: false } => write!(f, "NF4 in blocks of {block_size}"),
            Self::NF4 { block_size, double_quant: true } => {
                write!(f, "NF4 in blocks of {block_size} with 8-bit scales")
            }
        }
    }
}

/// All that it takes to read a matrix, beside its tensors.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    pub format: Format,
    /// Of the values.
    pub dims: [usize; 2],
    /// What double quantisation adds to each scale.
    pub nested_offset: f32,
}

impl Encoding {
    pub fn affine(bits: usize, group_size: usize, dims: [usize; 2]) -> Self {
        Self { format: Format::Affine { bits, group_size }, dims, nested_offset: 0.0 }
    }

    /// The shape and the possible dtypes of each part that the kernels read, in the order of their names.
    pub fn kernel_parts(&self) -> Vec<(Vec<usize>, &'static [DType])> {
        use DType::{BF16, F16, F32, U8, U32};
        let [rows, columns] = self.dims;
        let groups = (rows * columns).div_ceil(self.format.group_size());
        match self.format {
            Format::Affine { bits, group_size } => {
                let of_groups = (vec![rows, columns / group_size], &[F32, F16, BF16][..]);
                vec![(vec![rows, columns * bits / 32], &[U32]), of_groups.clone(), of_groups]
            }
            Format::NF4 { double_quant, .. } => {
                let mut parts: Vec<(_, &[_])> = vec![
                    (vec![(rows * columns).div_ceil(2), 1], &[U8]),
                    (vec![groups], if double_quant { &[U8] } else { &[F32] }),
                    (vec![NF4_VALUES.len()], &[F32]),
                ];
                if double_quant {
                    parts.push((vec![groups.div_ceil(NESTED_BLOCK_SIZE)], &[F32]));
                    parts.push((vec![1 << u8::BITS], &[F32]));
                }
                parts
            }
        }
    }

    /// Refuses parts that a kernel would misread, or read past.
    pub fn check(&self, parts: &[Tensor]) -> Result<()> {
        let Self { format, dims, .. } = *self;
        format.check(dims[1])?;
        if dims.contains(&0) {
            bail!("a matrix of shape {dims:?} is empty, and can't be quantised")
        }
        assert_eq!(parts.len(), format.part_names().len());
        for ((part, name), (shape, dtypes)) in parts.iter().zip(format.part_names()).zip(self.kernel_parts()) {
            if part.dims() != shape || !dtypes.contains(&part.dtype()) || !part.is_contiguous() {
                bail!(
                    "`{name}` is {} of shape {:?}, where a matrix of shape {dims:?} with {format} has {} of shape {shape:?}",
                    part.dtype().as_str(),
                    part.dims(),
                    Vec::from_iter(dtypes.iter().map(DType::as_str)).join(" or "),
                )
            }
        }
        Ok(())
    }
}
