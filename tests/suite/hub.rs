//! GPT-2 from the hub, with PEFT's adapters. `tests/pytorch/check_hub.py` prepares the files, and checks what this
//! writes.

use std::path::PathBuf;

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::functional::{add, narrow, reshape, transpose};
use candle_layers::*;

use crate::CPU;

const WIDTH: usize = 768;
const HEADS: usize = 12;

#[derive(Clone)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
}

#[derive(Clone)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

#[derive(Clone)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
}

#[derive(Clone)]
struct Transformer {
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

#[derive(Clone)]
struct Gpt2 {
    transformer: Transformer,
    lm_head: Linear,
}

impl_layer!(Attention { c_attn, c_proj });
impl_layer!(Mlp { c_fc, c_proj });
impl_layer!(Block { ln_1, attn, ln_2, mlp });
impl_layer!(Transformer { wte, wpe, h, ln_f });
impl_layer!(Gpt2 { transformer, lm_head });

fn distilgpt2() -> candle_core::Result<Gpt2> {
    let linear = |inputs, outputs| LinearOptions::new(inputs, outputs).build(DType::F32, CPU, &mut Generator::new(0));
    let table = |rows| EmbeddingOptions::new(rows, WIDTH).build(DType::F32, CPU, &mut Generator::new(0));
    let norm = || LayerNormOptions::new(vec![WIDTH]).build(DType::F32, CPU);
    let block = |_| {
        let attn = Attention { c_attn: linear(WIDTH, 3 * WIDTH)?, c_proj: linear(WIDTH, WIDTH)? };
        let mlp = Mlp { c_fc: linear(WIDTH, 4 * WIDTH)?, c_proj: linear(4 * WIDTH, WIDTH)? };
        Ok(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp })
    };
    let h = (0..6).map(block).collect::<candle_core::Result<_>>()?;
    let transformer = Transformer { wte: table(50257)?, wpe: table(1024)?, h, ln_f: norm()? };
    Ok(Gpt2 { lm_head: Linear::new(transformer.wte.weight().clone(), None), transformer })
}

impl Gpt2 {
    fn logits(&self, ids: &Tensor) -> Result<Tensor> {
        let Transformer { wte, wpe, h, ln_f } = &self.transformer;
        let length = ids.dim(0)?;
        let mut x = add(&wte.forward(ids)?, &narrow(wpe.weight(), 0, 0, length)?)?;
        for Block { ln_1, attn, ln_2, mlp } in h {
            let projected = reshape(&attn.c_attn.forward(&ln_1.forward(&x)?)?, (length, 3 * HEADS, ()))?;
            let heads = |part: usize| transpose(&narrow(&projected, 1, part * HEADS, HEADS)?, 0, 1);
            let causal = AttentionOptions::default().is_causal(true);
            let mixed = scaled_dot_product_attention(&heads(0)?, &heads(1)?, &heads(2)?, None, causal)?;
            x = add(&x, &attn.c_proj.forward(&reshape(&transpose(&mixed, 0, 1)?, (length, WIDTH))?)?)?;
            let hidden = "gelu_new".parse::<Activation>()?.forward(&mlp.c_fc.forward(&ln_2.forward(&x)?)?)?;
            x = add(&x, &mlp.c_proj.forward(&hidden)?)?;
        }
        Ok(self.lm_head.forward(&ln_f.forward(&x)?)?)
    }
}

#[test]
#[ignore = "`.ci/check-hub` runs it, on a downloaded model"]
fn gpt2_from_the_hub() -> Result<()> {
    let folder = PathBuf::from(std::env::var("HUB_CASES")?);
    let ids = &checkpoint::read(folder.join("gpt2-ids.safetensors"), CPU)?["ids"];
    let options = LoadOptions::transformers().transpose("*.c_attn").transpose("*.c_proj").transpose("*.c_fc");
    let (mut model, report) = build_and_load(folder.join("gpt2"), &options, distilgpt2)?;
    println!("{report}");
    let mut logits = vec![("base".to_owned(), model.logits(ids)?)];

    lora::load(&mut model, folder.join("gpt2-adapter"))?;
    logits.push(("adapted".into(), model.logits(ids)?));
    lora::save(&model, folder.join("gpt2-adapter-again"))?;
    lora::merge(&mut model)?;
    logits.push(("merged".into(), model.logits(ids)?));
    checkpoint::save(&logits, folder.join("gpt2-logits.safetensors"), &SaveOptions::default())?;

    let minilm = Vec::from_iter(checkpoint::read(folder.join("minilm"), CPU)?);
    // The second save has to find other names for its shards.
    for _ in 0..2 {
        checkpoint::save(&minilm, folder.join("minilm-in-shards"), &SaveOptions::default().max_shard_size(20_000_000))?;
    }
    Ok(())
}
