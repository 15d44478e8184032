//! ResNet-18 from candle-nn's layers and this crate's activations, loaded strictly from a PyTorch checkpoint.
//!
//! ```sh
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir out/resnet18
//! cargo run --release --example resnet18 -- out/resnet18
//! ```

mod common;

use std::path::PathBuf;

use anyhow::Context;
use candle_core::{D, DType, Device, Module, ModuleT, Result, Tensor};
use candle_layers::{BatchNorm, Generator, Init, Layer, Linear, NormalOptions, ReLU, SaveOptions, Sequential};
use candle_layers::{checkpoint, impl_layer};
use candle_nn::{Conv2d, Conv2dConfig, VarBuilder, VarMap};
use clap::Parser;

/// Runs ResNet-18 and prints each image's five likeliest ImageNet classes.
#[derive(Parser)]
struct Args {
    /// The downloaded folder of timm/resnet18.a1_in1k
    model: PathBuf,
    /// A safetensors file whose "images" are normalised, of shape (N, 3, H, W) [default: one image of noise]
    #[arg(long)]
    images: Option<PathBuf>,
    /// A safetensors file to write the "logits" to
    #[arg(long)]
    logits: Option<PathBuf>,
    /// cpu, cuda or metal
    #[arg(long, default_value = "cpu", value_parser = common::parse_device)]
    device: Device,
}

fn conv(inputs: usize, outputs: usize, size: usize, stride: usize, builder: VarBuilder) -> Result<Conv2d> {
    candle_nn::conv2d_no_bias(
        inputs,
        outputs,
        size,
        Conv2dConfig { stride, padding: size / 2, ..Default::default() },
        builder,
    )
}

#[derive(Clone)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    act: ReLU,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Option<Sequential>,
}

impl_layer!(Block { conv1, bn1, act, conv2, bn2, downsample });

impl Block {
    fn new(inputs: usize, outputs: usize, builder: VarBuilder) -> Result<Self> {
        let stride = outputs / inputs;
        let downsample = || -> Result<_> {
            let shrink = conv(inputs, outputs, 1, stride, builder.pp("downsample.0"))?;
            Ok(Sequential::new().with(shrink).with(BatchNorm::new(outputs, 1e-5, builder.pp("downsample.1"))?))
        };
        Ok(Self {
            conv1: conv(inputs, outputs, 3, stride, builder.pp("conv1"))?,
            bn1: BatchNorm::new(outputs, 1e-5, builder.pp("bn1"))?,
            act: ReLU::default(),
            conv2: conv(outputs, outputs, 3, 1, builder.pp("conv2"))?,
            bn2: BatchNorm::new(outputs, 1e-5, builder.pp("bn2"))?,
            downsample: (stride > 1).then(downsample).transpose()?,
        })
    }
}

impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let y = x
            .apply(&self.conv1)?
            .apply_t(&self.bn1, train)?
            .apply(&self.act)?
            .apply(&self.conv2)?
            .apply_t(&self.bn2, train)?;
        let shortcut = self.downsample.as_ref().map_or(Ok(x.clone()), |downsample| downsample.forward_t(x, train))?;
        self.act.forward(&(y + shortcut)?)
    }
}

#[derive(Clone)]
struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    act: ReLU,
    layer1: Sequential,
    layer2: Sequential,
    layer3: Sequential,
    layer4: Sequential,
    fc: Linear,
}

impl_layer!(ResNet { conv1, bn1, act, layer1, layer2, layer3, layer4, fc });

impl ResNet {
    fn new(builder: VarBuilder) -> Result<Self> {
        let stage = |name: &str, inputs, outputs| -> Result<_> {
            let builder = builder.pp(name);
            Ok(Sequential::new().with(Block::new(inputs, outputs, builder.pp(0))?).with(Block::new(
                outputs,
                outputs,
                builder.pp(1),
            )?))
        };
        Ok(Self {
            conv1: conv(3, 64, 7, 2, builder.pp("conv1"))?,
            bn1: BatchNorm::new(64, 1e-5, builder.pp("bn1"))?,
            act: ReLU::default(),
            layer1: stage("layer1", 64, 64)?,
            layer2: stage("layer2", 64, 128)?,
            layer3: stage("layer3", 128, 256)?,
            layer4: stage("layer4", 256, 512)?,
            fc: candle_nn::linear(512, 1000, builder.pp("fc"))?.into(),
        })
    }
}

impl ModuleT for ResNet {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let x = x.apply(&self.conv1)?.apply_t(&self.bn1, train)?.apply(&self.act)?;
        // After a ReLU, padding with zeros changes no maximum.
        let x = x.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?.max_pool2d_with_stride(3, 2)?;
        let stages = [&self.layer1, &self.layer2, &self.layer3, &self.layer4];
        stages
            .iter()
            .try_fold(x, |x, stage| stage.forward_t(&x, train))?
            .flatten_from(2)?
            .mean(D::Minus1)?
            .apply(&self.fc)
    }
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let mut generator = Generator::new(0);
    let mut model = ResNet::new(Init::Zeros.var_builder(&VarMap::new(), DType::F32, &args.device, &mut generator))?;
    model.load(&args.model)?;
    println!("loaded {} parameters", model.parameter_count());

    let images = match &args.images {
        Some(path) => checkpoint::read(path, &args.device)?.remove("images").context("the file has no \"images\"")?,
        None => {
            Init::Normal(NormalOptions::default()).sample((1, 3, 224, 224), DType::F32, &args.device, &mut generator)?
        }
    };
    let logits = model.inference_copy()?.forward_t(&images.to_dtype(DType::F32)?, false)?;
    for ranking in logits.to_device(&Device::Cpu)?.arg_sort_last_dim(false)?.to_vec2::<u32>()? {
        println!("likeliest classes: {:?}", &ranking[..5]);
    }
    if let Some(path) = &args.logits {
        checkpoint::save(&[("logits".into(), logits)], path, &SaveOptions::default())?;
    }
    Ok(())
}
