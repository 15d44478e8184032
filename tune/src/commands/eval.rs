//! `candle-tune eval`.

use std::path::PathBuf;

use anyhow::Result;
use candle_layers::parallel::World;

use super::setup::{ModelFlags, today};
use crate::console::Console;
use crate::data::{self, Encoder, PassSize};
use crate::evaluation::{Evaluation, Score};
use crate::flags::{DEFAULT_LENGTH, count};
use crate::tokenizer::Coverage;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// JSONL of "messages", of "prompt" and "completion", or of "text"; or plain text
    data: PathBuf,
    /// A folder of LoRA adapters to put on the model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Also count the records whose answers greedy generation would give exactly
    #[arg(long)]
    accuracy: bool,
    /// The most tokens in a sequence [default: chats are whole, and texts are split at 2048]
    #[arg(long, value_parser = count(1 << 20))]
    length: Option<usize>,
    /// Sequences in a batch
    #[arg(long, default_value_t = 8, value_parser = count(1 << 12))]
    batch: usize,
}

pub fn run(args: &Args, world: &World, console: &Console) -> Result<()> {
    let adapter = args.adapter.as_deref();
    let setup = args.model.open(adapter, today(), world, console)?;
    let encoder = Encoder {
        tokenizer: &setup.tokenizer,
        coverage: Coverage::Text,
        chat_length: args.length.unwrap_or(usize::MAX),
        text_length: args.length.unwrap_or(DEFAULT_LENGTH),
    };
    let data = data::prepare(&args.data, encoder, console)?;
    let model = setup.load(adapter)?;

    let pass = PassSize { sequences: args.batch, tokens: PassSize::default_tokens(&setup.device, false) };
    let evaluation = Evaluation { data: &data, pass, counts_right_answers: args.accuracy };
    let Score { loss, tokens, right } = evaluation.run(&model, world, console)?;
    console.print(format_args!("loss {loss:.5} over {tokens} tokens"));
    if args.accuracy {
        let percent = 100.0 * right as f64 / data.len() as f64;
        console.print(format_args!("accuracy {percent:.1}%: {right} of {} exactly right", data.len()));
    }
    Ok(())
}
