//! A layer's matrix, with any adapter.

use candle_core::{Result, Tensor};

use super::low_rank::{Adapter, Host, wide_values};
use crate::backend::Weight;
use crate::ops::{div, is_equal, masked_fill, mul, to_dtype};
use crate::tensor::{parameters, transfer};
use crate::tree::{Field, FieldKind, Layer, Visitor, VisitorMut, join};

#[derive(Clone, Debug)]
pub struct AdaptableWeight {
    base: Weight,
    lora: Lora,
}

/// What [`lora`](crate::lora) has done to a layer.
#[derive(Clone, Debug)]
pub enum Lora {
    None,
    Active(Box<Adapter>),
    /// The weight holds the update, and the adapter is outside the tree. With DoRA it has what each output was
    /// multiplied by, too.
    Merged(Box<Adapter>, Option<Tensor>),
}

impl AdaptableWeight {
    pub fn new(base: Weight) -> Self {
        parameters::register([base.tensor()]);
        Self { base, lora: Lora::None }
    }

    pub fn base(&self) -> &Weight {
        &self.base
    }

    pub fn lora(&self) -> &Lora {
        &self.lora
    }

    pub fn active_adapter(&self) -> Option<&Adapter> {
        if let Lora::Active(adapter) = &self.lora { Some(adapter) } else { None }
    }

    pub fn active_adapter_mut(&mut self) -> Option<&mut Adapter> {
        if let Lora::Active(adapter) = &mut self.lora { Some(adapter) } else { None }
    }

    pub fn set_base(&mut self, base: Weight) {
        self.base = base;
        self.declare_adapter();
    }

    /// `path` is the layer's, for errors.
    pub fn set_lora(&mut self, path: &str, lora: Lora) -> Result<()> {
        if let Weight::Float(weight) = &mut self.base
            && matches!(lora, Lora::Active(_)) != matches!(self.lora, Lora::Active(_))
            && !weight.track_op()
        {
            // A view of its own, since a clone of the layer holds the same tensor and has no part in this.
            let own = weight.broadcast_as(weight.shape())?;
            parameters::record_replacement(&join(path, "weight"), weight, &own);
            *weight = own;
        }
        self.lora = lora;
        self.declare_adapter();
        Ok(())
    }

    /// Takes on the adapter of a layer that has the same weight.
    pub fn share_adapter_of(&mut self, other: &Self) {
        self.lora = other.lora.clone();
    }

    /// What it would be with an active adapter merged, or with a merged one active again. The values are untracked.
    pub fn toggled(&self) -> Result<(Tensor, Lora)> {
        let (values, device) = (wide_values(&self.base)?, self.base.device());
        let (values, lora) = match self.lora.clone() {
            Lora::None => (values, Lora::None),
            Lora::Active(adapter) => {
                let stretch = adapter.stretch(&self.base)?.map(|stretch| stretch.detach());
                let mut values = adapter.added_to(values, 1.0)?;
                if let Some(stretch) = &stretch {
                    values = mul(&values, by_output(stretch, adapter.host)?)?;
                }
                (values, Lora::Merged(adapter, stretch))
            }
            Lora::Merged(mut adapter, stretch) => {
                adapter.to_device(device)?;
                let mut values = values;
                if let Some(stretch) = stretch {
                    let stretch = to_dtype(&transfer(&stretch, device)?, values.dtype())?;
                    // A row of zeros has no length, and stays as it is.
                    let stretch = masked_fill(&stretch, &is_equal(&stretch, 0.0)?, 1.0)?;
                    values = div(&values, by_output(&stretch, adapter.host)?)?;
                }
                (adapter.added_to(values, -1.0)?, Lora::Active(adapter))
            }
        };
        Ok((to_dtype(&values, self.base.dtype())?, lora))
    }

    pub fn visit_base<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        self.base.visit_field("weight", FieldKind::Parameter, visitor);
    }

    pub fn visit_base_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        self.base.visit_field_mut("weight", FieldKind::Parameter, visitor)?;
        // The weight may be a new one.
        self.declare_adapter();
        Ok(())
    }

    /// Copies a merged adapter, which the tree doesn't reach.
    pub fn unshare_merged(&mut self) -> Result<()> {
        if let Lora::Merged(adapter, _) = &mut self.lora {
            *adapter = adapter.deep_clone()?;
        }
        Ok(())
    }

    /// So that an op which is given the weight alone can refuse it.
    fn declare_adapter(&self) {
        if let Some(adapter) = self.active_adapter() {
            parameters::set_adapter(self.base.tensor(), &adapter.alive);
        }
    }
}

/// A vector with an element for each output, in a shape that broadcasts to the weight.
fn by_output(vector: &Tensor, host: Host) -> Result<Tensor> {
    vector.unsqueeze(usize::from(host == Host::Linear))
}
