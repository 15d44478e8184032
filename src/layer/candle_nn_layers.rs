//! candle-nn's own layers, in the tree.

use candle_core::Result;
use candle_nn::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding};

use crate::init::{Init, NormalOptions, fill_like_linear};
use crate::random::Generator;
use crate::tree::{Layer, Member, MemberMut, Visitor, VisitorMut};

/// candle hides the fields, so replacing a tensor means making the layer again.
macro_rules! weight_and_bias {
    ($($type:ty),+: |$layer:ident| $settings:expr, $rebuild:expr) => {$(
        impl Layer for $type {
            fn own_settings(&self) -> String {
                let $layer = self;
                format!("{}, bias={}", $settings, self.bias().is_some())
            }

            fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
                visitor("weight", Member::Parameter(self.weight().clone()));
                if let Some(bias) = self.bias() {
                    visitor("bias", Member::Parameter(bias.clone()));
                }
            }

            fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
                let mut weight = self.weight().clone();
                let mut bias = self.bias().cloned();
                visitor("weight", MemberMut::Parameter(&mut weight))?;
                if let Some(bias) = &mut bias {
                    visitor("bias", MemberMut::Parameter(bias))?;
                }
                let $layer = &*self;
                *self = $rebuild(weight, bias);
                Ok(())
            }

            fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                fill_like_linear((self.weight(), None), (self.bias(), None), generator)
            }
        }
    )+};
}

weight_and_bias!(
    candle_nn::Linear: |_layer| {
        let (outputs, inputs) = _layer.weight().dims2().unwrap_or_default();
        format!("in_features={inputs}, out_features={outputs}")
    },
    Self::new
);

weight_and_bias!(
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d: |layer| {
        let shape = layer.weight().dims();
        let config = layer.config();
        let stride = config.stride;
        let padding = config.padding;
        let dilation = config.dilation;
        format!("weight={shape:?}, stride={stride}, padding={padding}, dilation={dilation}")
    },
    |weight, bias| Self::new(weight, bias, *layer.config())
);

impl Layer for Embedding {
    fn own_settings(&self) -> String {
        format!("num_embeddings={}, embedding_dim={}", self.embeddings().dim(0).unwrap_or_default(), self.hidden_size())
    }

    fn visit<'a>(&'a self, visitor: Visitor<'_, 'a>) {
        visitor("weight", Member::Parameter(self.embeddings().clone()));
    }

    fn visit_mut(&mut self, visitor: VisitorMut) -> Result<()> {
        let mut weight = self.embeddings().clone();
        visitor("weight", MemberMut::Parameter(&mut weight))?;
        *self = Self::new(weight, self.hidden_size());
        Ok(())
    }

    fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
        Init::Normal(NormalOptions::default()).fill(self.embeddings(), generator)
    }
}
