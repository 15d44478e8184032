//! Where a launch's operands lie in memory, in as few dimensions as possible.

use std::cmp::Reverse;

use candle_core::DType;
use smallvec::SmallVec;

use crate::tensor::PerDim;

/// What a kernel does with an operand. Operands are kept in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Input,
    Output,
    /// A contiguous `(groups, columns)` matrix, with one row of sums for each group of rows.
    ColumnSums,
    /// One value for each row.
    RowResult,
}

/// One of a launch's buffers. Several operands may lie in the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Slot {
    Read(usize),
    Written(usize),
}

/// A strided view of a buffer. The offset and the strides count elements.
pub struct Operand {
    pub role: Role,
    pub slot: Slot,
    pub dtype: DType,
    pub offset: usize,
    pub strides: PerDim,
}

impl Operand {
    pub fn column_stride(&self) -> usize {
        self.strides[self.strides.len() - 1]
    }

    pub fn row_stride(&self) -> usize {
        self.strides[self.strides.len() - 2]
    }
}

/// The shape that all operands share. It has at least two dimensions, and the last runs along a row.
pub struct Geometry {
    pub dims: PerDim,
    pub operands: Vec<Operand>,
}

impl Geometry {
    /// Merges neighbouring dimensions that every operand walks as one, which keeps the order of the elements.
    /// With `along`, that dimension becomes the last and merges with no other.
    pub fn new(shape: &[usize], along: Option<usize>, mut operands: Vec<Operand>) -> Self {
        operands.sort_by_key(|operand| operand.role);
        let mut merged: SmallVec<[(usize, Option<usize>); 4]> = SmallVec::new();
        for (axis, &size) in shape.iter().enumerate().filter(|&(axis, &size)| size != 1 && Some(axis) != along) {
            match merged.last_mut() {
                Some((length, Some(outer))) if operands.iter().all(|o| o.strides[*outer] == o.strides[axis] * size) => {
                    *length *= size;
                    *outer = axis;
                }
                _ => merged.push((size, Some(axis))),
            }
        }
        merged.extend(along.map(|axis| (shape[axis], Some(axis))));
        while merged.len() < 2 {
            merged.insert(0, (1, None));
        }
        for operand in &mut operands {
            operand.strides = merged.iter().map(|(_, axis)| axis.map_or(0, |axis| operand.strides[axis])).collect();
        }
        Self { dims: merged.iter().map(|(size, _)| *size).collect(), operands }
    }

    /// For a kernel that may take the elements in any order: the one in which its last output lies in memory.
    pub fn in_output_order(shape: &[usize], mut operands: Vec<Operand>) -> Self {
        let output = operands.iter().rfind(|operand| operand.role == Role::Output);
        let Some(output) = output.filter(|output| !output.strides.iter().rev().is_sorted()) else {
            return Self::new(shape, None, operands);
        };
        let mut axes = Vec::from_iter(0..shape.len());
        axes.sort_by_key(|&axis| Reverse(output.strides[axis]));
        let sorted = |of_each: &[usize]| PerDim::from_iter(axes.iter().map(|&axis| of_each[axis]));
        for operand in &mut operands {
            operand.strides = sorted(&operand.strides);
        }
        Self::new(&sorted(shape), None, operands)
    }

    pub fn columns(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.dims[..self.dims.len() - 1].iter().product()
    }

    /// How many rows follow one another at [`Operand::row_stride`].
    pub fn rows_per_plane(&self) -> usize {
        self.dims[self.dims.len() - 2]
    }

    /// The offset of the furthest element.
    pub fn last_offset(&self, operand: &Operand) -> usize {
        operand.offset + self.dims.iter().zip(&operand.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }

    /// The offset of the first element of a row.
    pub fn row_offset(&self, operand: &Operand, mut row: usize) -> usize {
        let mut offset = operand.offset;
        for axis in (1..self.dims.len() - 1).rev() {
            offset += row % self.dims[axis] * operand.strides[axis];
            row /= self.dims[axis];
        }
        offset + row * operand.strides[0]
    }
}
