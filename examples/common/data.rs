//! Labelled data in a safetensors file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{D, DType, Device, IndexOp, ModuleT, Tensor};
use candle_layers::{Generator, checkpoint};

/// One row of features, and one class, for each sample.
pub struct Dataset {
    pub inputs: Tensor,
    pub labels: Tensor,
}

impl Dataset {
    /// The file holds a vector of class indices and one tensor of samples, under any names. If its metadata has a
    /// `scale`, the samples are multiplied by that.
    pub fn read(path: &Path, device: &Device) -> Result<Self> {
        let (tensors, metadata) = (checkpoint::read(path, &Device::Cpu)?, checkpoint::metadata(path)?);
        let parse = || {
            let (vectors, others): (Vec<_>, Vec<_>) = tensors.values().partition(|tensor| tensor.rank() == 1);
            let (&[labels], &[inputs]) = (&vectors[..], &others[..]) else {
                let found: Vec<_> =
                    tensors.iter().map(|(name, tensor)| format!("{name} {:?}", tensor.dims())).collect();
                bail!("expected samples of shape (N, ...) and labels of shape (N), but found {}", found.join(", "))
            };
            let count = labels.elem_count();
            ensure!(
                inputs.dims().first() == Some(&count),
                "there are {count} labels for samples of shape {:?}",
                inputs.dims()
            );
            ensure!(count >= 5, "there are {count} samples, and holding out a fifth takes at least 5");

            let labels = labels.to_dtype(DType::F64)?;
            let is_class = |label: &f64| label.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(label);
            if let Some(label) = labels.to_vec1::<f64>()?.into_iter().find(|label| !is_class(label)) {
                bail!("the label {label} is not a class index")
            }
            let scale: f64 =
                metadata.get("scale").map_or(Ok(1.0), |text| text.parse()).context("the scale is not a number")?;
            let inputs = (inputs.to_dtype(DType::F32)?.flatten_from(1)? * scale)?;
            ensure!(
                inputs.flatten_all()?.to_vec1::<f32>()?.iter().all(|x| x.is_finite()),
                "a sample holds NaN or infinity"
            );
            Ok(Self { inputs: inputs.to_device(device)?, labels: labels.to_dtype(DType::U32)?.to_device(device)? })
        };
        parse().with_context(|| path.display().to_string())
    }

    pub fn count(&self) -> usize {
        self.labels.elem_count()
    }

    /// Enough to notice that a run is being resumed on other data.
    pub fn fingerprint(&self) -> Result<String> {
        let (inputs, labels) = (self.inputs.flatten_all()?.to_vec1::<f32>()?, self.labels.to_vec1::<u32>()?);
        let words = inputs.into_iter().map(f32::to_bits).chain(labels);
        let checksum = words.fold(0u32, |sum, word| sum.rotate_left(5).wrapping_mul(31).wrapping_add(word));
        Ok(format!("{} samples with checksum {checksum:08x}", self.count()))
    }

    /// `indices` must be on the samples' device.
    pub fn select(&self, indices: &Tensor) -> candle_core::Result<Self> {
        Ok(Self { inputs: self.inputs.index_select(indices, 0)?, labels: self.labels.index_select(indices, 0)? })
    }

    /// Every index once, in a random order, on the samples' device.
    pub fn shuffled_indices(&self, generator: &mut Generator) -> Result<Tensor> {
        Ok(Tensor::new(generator.permutation(self.count().try_into()?), self.inputs.device())?)
    }

    /// Four fifths to train on, and a fifth to hold out. The split is the same whatever the run's seed.
    pub fn split(&self) -> Result<(Self, Self)> {
        let order = self.shuffled_indices(&mut Generator::new(0))?;
        let held_out = self.count() / 5;
        Ok((self.select(&order.i(held_out..)?)?, self.select(&order.i(..held_out)?)?))
    }

    /// The share of the samples that `model` gets right, in percent.
    pub fn accuracy(&self, model: &impl ModuleT) -> Result<f32> {
        let logits = model.forward_t(&self.inputs, false)?;
        let (classes, highest) = (logits.dim(D::Minus1)?, self.labels.max(0)?.to_scalar::<u32>()?);
        ensure!((highest as usize) < classes, "the label {highest} is out of range for the model's {classes} classes");
        let right = logits.argmax(D::Minus1)?.eq(&self.labels)?;
        Ok(100.0 * right.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?)
    }
}
