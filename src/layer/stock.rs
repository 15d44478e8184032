//! candle-nn's own layers, in the tree.

use candle_core::Result;
use candle_nn::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Embedding};

use crate::init::{Init, NormalOptions, fill_like_linear};
use crate::random::Generator;
use crate::tree::{Layer, Member, MemberMut, Visitor, VisitorMut};

/// candle hides the fields, so replacing a tensor means making the layer again.
macro_rules! weight_and_bias {
    ($type:ty, |$layer:ident| $settings:expr $(, $config:ident)?) => {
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
                *self = Self::new(weight, bias $(, *self.$config())?);
                Ok(())
            }

            fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                fill_like_linear((self.weight(), None), (self.bias(), None), generator)
            }
        }
    };
}

weight_and_bias!(candle_nn::Linear, |layer| {
    let (outputs, inputs) = layer.weight().dims2().unwrap_or_default();
    format!("in_features={inputs}, out_features={outputs}")
});

macro_rules! convolutions {
    ($($type:ty),*) => {$(
        weight_and_bias!($type, |layer| {
            let shape = layer.weight().dims();
            let config = layer.config();
            let stride = config.stride;
            let padding = config.padding;
            let dilation = config.dilation;
            format!("weight={shape:?}, stride={stride}, padding={padding}, dilation={dilation}")
        }, config);
    )*};
}
convolutions!(Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d);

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
