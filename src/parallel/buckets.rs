//! Sums an accumulator's gradients over the ranks, a few messages at a time.

use std::ops::Range;

use candle_core::{Result, Tensor};

use crate::autograd::{IncrementalPass, check_reached_a_variable};
use crate::backend::collective::{Engine, Pending, pack};
use crate::backend::filled;
use crate::optim::Accumulator;
use crate::tensor::compute_dtype;

/// Splits `parameters` into ranges that are each sent as one message. The last parameters come first, because the
/// backward pass finishes them first.
pub fn plan(parameters: &[Tensor], bucket_bytes: usize) -> Vec<Range<usize>> {
    let mut buckets: Vec<Range<usize>> = Vec::new();
    let mut bytes = 0;
    for (index, parameter) in parameters.iter().enumerate().rev() {
        let dtype = compute_dtype(parameter.dtype());
        let size = parameter.elem_count() * dtype.size_in_bytes();
        let is_like =
            |other: &Tensor| compute_dtype(other.dtype()) == dtype && other.device().same_device(parameter.device());
        match buckets.last_mut() {
            Some(bucket) if bytes + size <= bucket_bytes && is_like(&parameters[bucket.start]) => {
                bucket.start = index;
                bytes += size;
            }
            _ => {
                buckets.push(index..index + 1);
                bytes = size;
            }
        }
    }
    buckets
}

/// The sums of all buckets, while they are under way.
pub struct Exchange {
    parameters: Vec<Tensor>,
    buckets: Vec<(Range<usize>, Pending)>,
    /// For each parameter, whether this rank had a gradient. If not, it sent zeros.
    pub had_gradient: Vec<bool>,
}

impl Exchange {
    /// Takes the gradients out of `gradients`, adds those of `pass`, and sends them times `factor`. Each bucket leaves
    /// as soon as the pass has filled it.
    pub fn start(
        peers: &dyn Engine,
        gradients: &mut Accumulator,
        mut pass: Option<IncrementalPass>,
        factor: f64,
        bucket_bytes: usize,
    ) -> Result<Self> {
        let parameters = Vec::from_iter(gradients.parameters().map(|(_, parameter)| parameter.clone()));
        if let Some(pass) = &mut pass
            && !parameters.iter().all(|parameter| peers.overlaps(parameter.device()))
        {
            pass.run_all()?;
        }
        let mut exchange = Self { had_gradient: vec![false; parameters.len()], parameters, buckets: Vec::new() };
        let mut reached = Vec::new();
        for bucket in plan(&exchange.parameters, bucket_bytes) {
            if let Some(pass) = &mut pass {
                for index in bucket.clone() {
                    let Some(gradient) = pass.take(&exchange.parameters[index])? else { continue };
                    gradients.add_at(index, &gradient)?;
                    reached.push(exchange.parameters[index].clone());
                }
            }
            let pending = exchange.send(peers, bucket.clone(), gradients, factor)?;
            exchange.buckets.push((bucket, pending));
        }
        if let Some(pass) = pass {
            // Both checks ask only which variables had gradients, so each parameter serves as a placeholder for its
            // gradient.
            let mut all = pass.finish()?;
            for parameter in reached {
                all.insert(&parameter, parameter.clone());
            }
            gradients.note_pass(&all);
            if factor != 0.0 {
                check_reached_a_variable(&all)?;
            }
        }
        Ok(exchange)
    }

    fn send(
        &mut self,
        peers: &dyn Engine,
        bucket: Range<usize>,
        gradients: &mut Accumulator,
        factor: f64,
    ) -> Result<Pending> {
        let first = &self.parameters[bucket.start];
        let dtype = compute_dtype(first.dtype());
        let zero = filled(0.0, (), dtype, first.device())?;
        let mut parts = Vec::new();
        for index in bucket {
            let sum = gradients.replace_at(index, None);
            self.had_gradient[index] = sum.is_some();
            parts.push(match sum {
                Some(sum) if factor != 0.0 => sum,
                // The gradient of a mean over nothing may be NaN.
                _ => zero.broadcast_as(self.parameters[index].shape())?,
            });
        }
        let vector = pack(&parts, factor, dtype)?;
        if vector.elem_count() == 0 { Ok(Box::new(|| Ok(vector))) } else { peers.start_sum(vector) }
    }

    /// Waits for the sums, and gives them to `gradients` for each parameter that `is_used` by some rank.
    pub fn finish(self, gradients: &mut Accumulator, is_used: &[bool]) -> Result<()> {
        for (bucket, wait_for_sum) in self.buckets {
            let vector = wait_for_sum()?;
            let mut start = 0;
            for index in bucket {
                let shape = self.parameters[index].shape();
                let sum = vector.narrow(0, start, shape.elem_count())?.reshape(shape)?;
                gradients.replace_at(index, is_used[index].then_some(sum));
                start += shape.elem_count();
            }
        }
        Ok(())
    }
}
