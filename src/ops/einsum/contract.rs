//! Contracts the operands of an equation in pairs, from the left.

use candle_core::{Result, Tensor, bail};

use super::equation::{Equation, Label};
use crate::ops::arithmetic::mul;
use crate::ops::matmul::matmul;
use crate::ops::rearrange::select;
use crate::ops::sums::sum;
use crate::ops::views::{contiguous, permute, reshape, with_unit_dims};
use crate::tensor::{check_float, check_same_device, check_same_dtype};

const NAME: &str = "einsum";

/// Sums of products of `operands`, in the notation of `torch.einsum`, such as `"bhqd,bhkd->bhqk"`.
///
/// The operands are contracted in pairs from the left, so put first those that make the smallest result.
pub fn einsum(equation: &str, operands: &[impl AsRef<Tensor>]) -> Result<Tensor> {
    evaluate(equation, &Vec::from_iter(operands.iter().map(AsRef::as_ref)))
}

fn evaluate(equation: &str, operands: &[&Tensor]) -> Result<Tensor> {
    let Equation { inputs, output } = Equation::parse(equation, operands)?;
    for operand in operands {
        check_float(NAME, operand.dtype())?;
        check_same_dtype(NAME, ("first operand", operands[0]), ("other", operand))?;
        check_same_device(NAME, ("first operand", operands[0]), ("other", operand))?;
    }
    let factor = |index: usize| Factor { tensor: operands[index].clone(), labels: inputs[index].clone() }.diagonal();
    let mut result = factor(0)?;
    for index in 1..operands.len() {
        result = result.times(factor(index)?, &[&output[..], &inputs[index + 1..].concat()].concat())?;
    }
    contiguous(&result.summed(|label| !output.contains(label))?.arranged(&output)?)
}

/// A tensor, and the label of each of its dimensions.
struct Factor {
    tensor: Tensor,
    labels: Vec<Label>,
}

impl Factor {
    fn dim(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    /// 1 for a label that it lacks.
    fn size(&self, label: &Label) -> usize {
        self.dim(label).map_or(1, |dim| self.tensor.dims()[dim])
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|label| self.size(label)).collect()
    }

    /// Its dimensions in this order. One that is left out must have a size of 1.
    fn arranged(&self, labels: &[Label]) -> Result<Tensor> {
        let mut order = Vec::from_iter(labels.iter().filter_map(|label| self.dim(label)));
        order.extend((0..self.labels.len()).filter(|&dim| !labels.contains(&self.labels[dim])));
        let permuted = permute(&self.tensor, order)?;
        let dims = self.sizes(labels);
        if permuted.dims() == dims { Ok(permuted) } else { with_unit_dims(NAME, &permuted, &dims) }
    }

    /// The elements at which the dimensions that share a label agree.
    fn diagonal(self) -> Result<Self> {
        let Self { tensor, labels } = &self;
        let repeated =
            (0..labels.len()).find_map(|dim| Some((self.dim(&labels[dim]).filter(|&first| first < dim)?, dim)));
        let Some((first, second)) = repeated else { return Ok(self) };
        let size = tensor.dims()[first];
        if size != tensor.dims()[second] {
            bail!("{NAME}: dims {first} and {second} of shape {:?} share a letter, but not a size", tensor.dims())
        }
        let others = Vec::from_iter((0..labels.len()).filter(|&dim| dim != first && dim != second));
        let dims = Vec::from_iter(others.iter().map(|&dim| tensor.dims()[dim]).chain([size * size]));
        let squares = reshape(&permute(tensor, [&others[..], &[first, second]].concat())?, dims)?;
        let tensor = select(NAME, &squares, others.len(), size, |position| position * (size + 1))?;
        Self { tensor, labels: others.into_iter().chain([first]).map(|dim| labels[dim]).collect() }.diagonal()
    }

    fn summed(self, is_summed: impl Fn(&Label) -> bool) -> Result<Self> {
        let dims = Vec::from_iter((0..self.labels.len()).filter(|&dim| is_summed(&self.labels[dim])));
        if dims.is_empty() {
            return Ok(self);
        }
        let labels = self.labels.iter().filter(|label| !is_summed(label)).copied().collect();
        Ok(Self { tensor: sum(&self.tensor, dims)?, labels })
    }

    /// The product, summed over each label that isn't `needed` later.
    fn times(self, other: Self, needed: &[Label]) -> Result<Self> {
        let is_shared = |label: &Label| self.size(label) != 1 && other.size(label) != 1;
        if let Some(label) = self.labels.iter().find(|label| is_shared(label) && self.size(label) != other.size(label))
        {
            let name = if let Label::Letter(letter) = label { letter.to_string() } else { "...".into() };
            bail!("{NAME}: {name:?} has sizes {} and {}, which don't broadcast", self.size(label), other.size(label))
        }
        let mut labels = self.labels.clone();
        labels.extend(other.labels.iter().filter(|label| self.dim(label).is_none()));
        let (kept, dropped): (Vec<Label>, Vec<Label>) = labels.iter().partition(|label| needed.contains(label));
        let (depth, alone): (Vec<Label>, Vec<Label>) = dropped.into_iter().partition(is_shared);
        let (stack, own): (Vec<Label>, Vec<Label>) = kept.iter().partition(|label| is_shared(label));
        let (rows, columns): (Vec<Label>, Vec<Label>) = own.into_iter().partition(|label| self.size(label) != 1);
        // A label that is constant in one factor is summed within the other.
        let left = self.summed(|label| alone.contains(label))?;
        let right = other.summed(|label| alone.contains(label))?;
        if depth.is_empty() {
            return Ok(Self { tensor: mul(&left.arranged(&kept)?, right.arranged(&kept)?)?, labels: kept });
        }

        let product = matmul(&left.matrices(&stack, &rows, &depth)?, &right.matrices(&stack, &depth, &columns)?)?;
        let dims = [left.sizes(&stack), left.sizes(&rows), right.sizes(&columns)].concat();
        Ok(Self { tensor: reshape(&product, dims)?, labels: [stack, rows, columns].concat() })
    }

    fn matrices(&self, stack: &[Label], rows: &[Label], columns: &[Label]) -> Result<Tensor> {
        let arranged = self.arranged(&[stack, rows, columns].concat())?;
        let dims =
            [self.sizes(stack), [rows, columns].map(|labels| self.sizes(labels).iter().product()).into()].concat();
        // A product reads any layout, so only merging dimensions may need a copy.
        if arranged.dims() == dims { Ok(arranged) } else { reshape(&arranged, dims) }
    }
}
