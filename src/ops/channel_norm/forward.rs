//! The norm's checks and its forward pass.

use candle_core::{DType, Result, Tensor, bail};

use super::backward::{Parameter, Saved};
use super::composed;
use super::formulas::Normalise;
use super::sets::Sets;
use super::statistics::{Moments, Running};
use crate::autograd::{Op, is_recomputing, is_recording};
use crate::backend::{Kernel, Launch, filled, mul};
use crate::ops::spatial::unfit;
use crate::tensor::{Fresh, Order, check_float, check_same_device, check_same_dtype, is_half, storage_address};

/// One normalisation of an input of the shape `(batch, channels, ...)`.
pub struct ChannelNorm<'a> {
    pub name: &'static str,
    /// With `Some`, statistics are per sample, over this many groups of channels. With `None`, they are per channel,
    /// over the whole batch.
    pub groups: Option<usize>,
    pub weight: Option<&'a Tensor>,
    pub bias: Option<&'a Tensor>,
    pub running: Option<Running<'a>>,
    /// Whether the input's own statistics are used even if there are running ones.
    pub training: bool,
    pub eps: f64,
    /// Whether the input's own mean is subtracted.
    pub centred: bool,
}

impl ChannelNorm<'_> {
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        self.check(x)?;
        let fixed = self.running.filter(|_| !self.training);
        let to_update = self.running.filter(|running| self.training && running.is_updated && !is_recomputing());
        let sets = Sets::new(self.name, x, self.groups.filter(|_| fixed.is_none()))?;
        if x.elem_count() == 0 {
            to_update.map_or(Ok(()), Running::count_batch)?;
            return self.empty_output(x);
        }
        if let Some(running) = fixed {
            return self.normalise(sets, x, running.moments(sets, self.eps)?, fixed);
        }

        let (moments, [mean, variance]) = Moments::measure(sets, &x.detach(), self.centred, self.eps)?;
        let y = self.normalise(sets, x, moments, None)?;
        // The running statistics are updated last, so that a call that fails changes nothing.
        if let Some(running) = to_update {
            running.count_batch()?;
            if self.centred {
                running.update(sets, running.mean, &mean)?;
            }
            running.update(sets, running.variance, &variance)?;
        }
        Ok(y)
    }

    fn inputs<'a>(&'a self, x: &'a Tensor) -> Vec<&'a Tensor> {
        [Some(x), self.weight, self.bias].into_iter().flatten().collect()
    }

    fn normalise(&self, sets: Sets, x: &Tensor, moments: Moments, fixed: Option<Running>) -> Result<Tensor> {
        const NORMALISE: Kernel = Kernel::map::<Normalise, _, _, _>();
        let mut op = Op::new(self.name, &self.inputs(x))?;
        let reads_input = fixed.is_none() || op.needs_grad(1) || op.needs_grad(2);
        let saved_x = reads_input.then(|| op.save(x));
        let constant = |value| filled(value, sets.channels, sets.wide, x.device());
        let weight = self.weight.map_or_else(|| constant(1.0), |weight| Ok(op.save(weight)))?;
        let bias = self.bias.map_or_else(|| constant(0.0), |bias| Ok(bias.detach()))?;
        let scale = mul(&moments.inverse_std, &weight, sets.wide)?.into_tensor();

        let of_channels = sets.all_broadcastable(&[&moments.shrink, &moments.centre, &moments.drift, &scale, &bias])?;
        let launch = Launch::new(self.name, &NORMALISE, x).read(x)?.read_all(&of_channels)?;
        let [y] = launch.write_in(Order::inherited(&[x]), x.dtype()).run()?;

        let mut parameters = Vec::new();
        for (role, tensor) in [(Parameter::Weight, self.weight), (Parameter::Bias, self.bias)] {
            let Some(tensor) = tensor else { continue };
            let input_index = 1 + parameters.len();
            parameters.push(op.needs_grad(input_index).then_some((role, tensor.dtype())));
        }
        let saved = Saved {
            sets,
            x: saved_x,
            moments,
            weight,
            fixed_scale: fixed.map(|_| scale),
            centred: self.centred,
            eps: self.eps,
            input_needs_grad: op.needs_grad(0),
            parameters,
        };
        op.record_with_context(y, move |context, grad| {
            if is_recording() { composed::terms(&saved, context, &grad) } else { saved.terms(grad) }
        })
    }

    /// For an input with no elements. All its gradients are zeros.
    fn empty_output(&self, x: &Tensor) -> Result<Tensor> {
        let inputs = self.inputs(x);
        let op = Op::new(self.name, &inputs)?;
        let inputs = Vec::from_iter(inputs.into_iter().map(Tensor::detach));
        let zeros_like = |like: &Tensor| Fresh::zeros(like.shape().clone(), like.dtype(), like.device());
        op.record(zeros_like(x)?, move |_| inputs.iter().map(|input| Ok(Some(zeros_like(input)?.into()))).collect())
    }

    pub(super) fn check(&self, x: &Tensor) -> Result<()> {
        let name = self.name;
        check_float(name, x.dtype())?;
        if self.eps.is_nan() || self.eps < 0.0 {
            bail!("{name}: eps must be at least 0, but is {}", self.eps)
        }
        let Some(&channels) = x.dims().get(1) else { return Err(unfit(name, x, "it needs a batch and channels")) };
        if let Some(groups) = self.groups.filter(|&groups| groups == 0 || !channels.is_multiple_of(groups)) {
            return Err(unfit(name, x, format_args!("its {channels} channels can't form {groups} groups")));
        }
        let mean = self.running.map(|running| running.mean);
        let variance = self.running.map(|running| running.variance);
        let roles = [("weight", self.weight), ("bias", self.bias), ("running_mean", mean), ("running_var", variance)];
        for (role, tensor) in roles {
            let Some(tensor) = tensor else { continue };
            if tensor.dims() != [channels] {
                let cause = format!("the {role} is for {:?} channels, not {channels}", tensor.dims());
                return Err(unfit(name, x, cause));
            }
            if !(is_half(x.dtype()) && tensor.dtype() == DType::F32) {
                check_same_dtype(name, ("input", x), (role, tensor))?;
            }
            check_same_device(name, ("input", x), (role, tensor))?;
        }
        if let Some(Running { mean, variance, .. }) = self.running
            && self.training
            && !(has_own_storage(mean, [x, variance]) && has_own_storage(variance, [x, mean]))
        {
            bail!("{name}: the running statistics are updated in place, so each needs storage of its own")
        }
        Ok(())
    }
}

fn has_own_storage(tensor: &Tensor, others: [&Tensor; 2]) -> bool {
    !tensor.layout().has_internal_overlap() && !others.map(storage_address).contains(&storage_address(tensor))
}
