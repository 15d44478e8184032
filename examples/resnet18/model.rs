//! ResNet-18, with the names that timm and torchvision give its tensors.

use candle_core::{DType, Device, ModuleT, Result, Tensor};
use candle_layers::functional::{adaptive_avg_pool2d, add, flatten, max_pool2d};
use candle_layers::{
    AdaptiveAvgPool2dOptions, BatchNorm2d, BatchNorm2dOptions, Conv2d, Conv2dOptions, FlattenOptions, Generator,
    Linear, LinearOptions, MaxPool2dOptions, ReLU, Sequential, impl_layer,
};

/// The channels that reach the classifier.
pub const FEATURES: usize = 512;

struct Parts<'a> {
    device: &'a Device,
    generator: &'a mut Generator,
}

impl Parts<'_> {
    fn conv(&mut self, inputs: usize, outputs: usize, size: usize, stride: usize) -> Result<Conv2d> {
        let options = Conv2dOptions::new(inputs, outputs, size).stride(stride).padding(size / 2).bias(false);
        options.build(DType::F32, self.device, self.generator)
    }

    fn norm(&mut self, channels: usize) -> Result<BatchNorm2d> {
        BatchNorm2dOptions::new(channels).build(DType::F32, self.device, self.generator)
    }

    fn block(&mut self, inputs: usize, outputs: usize) -> Result<Block> {
        let stride = outputs / inputs;
        let mut downsample = Sequential::new();
        if stride > 1 {
            downsample.push(self.conv(inputs, outputs, 1, stride)?);
            downsample.push(self.norm(outputs)?);
        }
        Ok(Block {
            conv1: self.conv(inputs, outputs, 3, stride)?,
            bn1: self.norm(outputs)?,
            act: ReLU::default(),
            conv2: self.conv(outputs, outputs, 3, 1)?,
            bn2: self.norm(outputs)?,
            downsample,
        })
    }

    fn stage(&mut self, inputs: usize, outputs: usize) -> Result<Sequential> {
        Ok(Sequential::new().with(self.block(inputs, outputs)?).with(self.block(outputs, outputs)?))
    }
}

#[derive(Clone)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    act: ReLU,
    conv2: Conv2d,
    bn2: BatchNorm2d,
    downsample: Sequential,
}

impl_layer!(Block { conv1, bn1, act, conv2, bn2, downsample });

impl ModuleT for Block {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let y = x.apply(&self.conv1)?.apply_t(&self.bn1, train)?.apply(&self.act)?;
        let y = y.apply(&self.conv2)?.apply_t(&self.bn2, train)?;
        add(&y, &x.apply_t(&self.downsample, train)?)?.apply(&self.act)
    }
}

#[derive(Clone)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    act: ReLU,
    layer1: Sequential,
    layer2: Sequential,
    layer3: Sequential,
    layer4: Sequential,
    pub fc: Linear,
}

impl_layer!(ResNet { conv1, bn1, act, layer1, layer2, layer3, layer4, fc });

impl ResNet {
    pub fn new(classes: usize, device: &Device, generator: &mut Generator) -> Result<Self> {
        let mut parts = Parts { device, generator };
        Ok(Self {
            conv1: parts.conv(3, 64, 7, 2)?,
            bn1: parts.norm(64)?,
            act: ReLU::default(),
            layer1: parts.stage(64, 64)?,
            layer2: parts.stage(64, 128)?,
            layer3: parts.stage(128, 256)?,
            layer4: parts.stage(256, FEATURES)?,
            fc: LinearOptions::new(FEATURES, classes).build(DType::F32, device, generator)?,
        })
    }
}

impl ModuleT for ResNet {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        // These are the largest tensors, so each goes as soon as the next is made.
        let mut x = x.apply(&self.conv1)?.apply_t(&self.bn1, train)?;
        x = x.apply(&self.act)?;
        x = max_pool2d(&x, MaxPool2dOptions::new(3).stride(2).padding(1))?;
        for stage in [&self.layer1, &self.layer2, &self.layer3, &self.layer4] {
            x = stage.forward_t(&x, train)?;
        }
        x = adaptive_avg_pool2d(&x, AdaptiveAvgPool2dOptions::new(1))?;
        flatten(&x, FlattenOptions::default())?.apply(&self.fc)
    }
}
