//! A vision transformer that learns from a frozen teacher, with DINO's loss. The batch has two views of each image,
//! one in each half.

use candle_core::{Module, Result, Tensor};
use candle_layers::autograd::no_grad;
use candle_layers::functional::{self as f, Chainable};
use candle_layers::{AttentionOptions, Conv2d, Conv2dOptions, Layer, LayerNorm, Linear, impl_layer};

use super::{Batch, Network, Parts, Size};

const PATCH: usize = 8;
const PATCHES: usize = 64;
const HEADS: usize = 4;
const PROTOTYPES: usize = 1024;
const STUDENT_TEMPERATURE: f64 = 0.1;
const TEACHER_TEMPERATURE: f64 = 0.04;

#[derive(Clone)]
struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    out: Linear,
    norm2: LayerNorm,
    up: Linear,
    down: Linear,
}

impl_layer!(Block { norm1, qkv, out, norm2, up, down });

impl Block {
    fn new(width: usize, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            norm1: parts.layer_norm(width)?,
            qkv: parts.linear(width, 3 * width)?,
            out: parts.linear(width, width)?,
            norm2: parts.layer_norm(width)?,
            up: parts.linear(width, 4 * width)?,
            down: parts.linear(4 * width, width)?,
        })
    }
}

impl Module for Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (batch, tokens, _) = x.dims3()?;
        let qkv = x.chain().apply(&self.norm1)?.apply(&self.qkv)?;
        let qkv = qkv.reshape((batch, tokens, 3 * HEADS, ()))?.transpose(1, 2)?.chunk(3, 1)?;
        let mixed = f::scaled_dot_product_attention(&qkv[0], &qkv[1], &qkv[2], None, AttentionOptions::default())?;
        let x = mixed.chain().transpose(1, 2)?.flatten_from(2)?.apply(&self.out)?.add(x)?;
        Ok(x.apply(&self.norm2)?.apply(&self.up)?.gelu_erf()?.apply(&self.down)?.add(&x)?.into_tensor())
    }
}

#[derive(Clone)]
struct VisionTransformer {
    class_token: Tensor,
    positions: Tensor,
    prototypes: Tensor,
    patches: Conv2d,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

impl_layer!(VisionTransformer { class_token, positions, prototypes, patches, blocks, norm, head });

impl VisionTransformer {
    fn new(Size { width, depth }: Size, parts: &mut Parts) -> Result<Self> {
        Ok(Self {
            class_token: parts.parameter((1, 1, width))?,
            positions: parts.parameter((1 + PATCHES, width))?,
            prototypes: parts.parameter((PROTOTYPES, width))?,
            patches: parts.conv(Conv2dOptions::new(3, width, PATCH).stride(PATCH))?,
            blocks: parts.repeat(depth, |parts| Block::new(width, parts))?,
            norm: parts.layer_norm(width)?,
            head: parts.linear(width, width)?,
        })
    }
}

impl Module for VisionTransformer {
    /// The cosine between each image and each prototype.
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let patches = images.chain().apply(&self.patches)?.flatten_from(2)?.transpose(1, 2)?;
        let (batch, _, width) = patches.dims3()?;
        let class_token = self.class_token.chain().expand((batch, 1, width))?;
        let mut x = f::cat(&[class_token, patches], 1)?.chain().add(&self.positions)?;
        for block in &self.blocks {
            x = x.apply(block)?;
        }
        let features = x.narrow(1, 0, 1)?.squeeze(1)?.apply(&self.norm)?.apply(&self.head)?.normalize(1)?;
        f::linear(&features, &f::normalize(&self.prototypes, 1)?, None)
    }
}

#[derive(Clone)]
pub struct Dino {
    student: VisionTransformer,
    teacher: VisionTransformer,
}

impl_layer!(Dino { student, teacher });

impl Network for Dino {
    fn new(size: Size, parts: &mut Parts) -> Result<Self> {
        let student = VisionTransformer::new(size, parts)?;
        let mut teacher = student.deep_clone()?;
        teacher.freeze("")?;
        Ok(Self { student, teacher })
    }

    fn loss(&self, batch: &Batch) -> Result<Tensor> {
        let images = batch["images"].chain();
        let targets = no_grad(|| {
            let cosines = images.apply(&self.teacher)?;
            let shares = cosines.sub(&cosines.mean(0)?)?.div(TEACHER_TEMPERATURE)?.softmax(1)?;
            // Each view learns from the other.
            f::roll(&shares, images.dim(0)? as i32 / 2, 0)
        })?;
        let log_shares = images.apply(&self.student)?.div(STUDENT_TEMPERATURE)?.log_softmax(1)?;
        Ok(log_shares.mul(&targets)?.sum(1)?.mean_all()?.neg()?.into_tensor())
    }
}
