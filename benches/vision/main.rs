//! Times convolutional networks and their layers beside both of PyTorch's layouts, each in a process of its own.

#[path = "../common/mod.rs"]
mod common;
mod networks;
mod peak;

use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use common::{Args, Peer, Table, median_seconds, peak_memory_growth, threads};
use networks::{Network, Work};
use serde_json::json;

/// Contenders take turns, and each keeps its best median.
const ROUNDS: usize = 3;
const SECONDS_IN_A_TURN: f64 = 1.0;

/// Each row's name, its network, batch and image size, and whether it trains.
const NETWORKS: [(&str, Network, usize, usize, bool); 7] = [
    ("plain, 64 × 32²", Network::Plain, 64, 32, true),
    ("plain, 640 × 32²", Network::Plain, 640, 32, true),
    ("separable, 16 × 96²", Network::Separable, 16, 96, true),
    ("separable, 160 × 96²", Network::Separable, 160, 96, true),
    ("ResNet-18, 16 × 224²", Network::ResNet, 16, 224, true),
    ("ResNet-18 inference, 16 × 224²", Network::ResNet, 16, 224, false),
    ("ResNet-18 inference, 1 × 224²", Network::ResNet, 1, 224, false),
];

/// The best time of a step, the most memory that it took, and its operations in products. NaN if not measured.
#[derive(Clone, Copy)]
struct Measured {
    seconds: f64,
    mib: f64,
    operations: f64,
}

/// Ours, and PyTorch's in the faster of its layouts.
fn measure(args: &Args, work: &Work) -> Result<[Measured; 2]> {
    let mut results = [Measured { seconds: f64::NAN, mib: f64::NAN, operations: f64::NAN }; 3];
    for _ in 0..ROUNDS {
        for (channels_last, result) in [None, Some(false), Some(true)].into_iter().zip(&mut results) {
            let mut command = match (channels_last, &args.python) {
                (None, _) => Command::new(std::env::current_exe()?),
                (Some(_), Some(python)) => Command::new(python),
                (Some(_), None) => continue,
            };
            match channels_last {
                None => command.arg("--child=vision"),
                Some(_) => command.args(["benches/vision_peer.py", &threads().to_string()]),
            };
            let request = json!({"work": work, "channels_last": channels_last, "budget": SECONDS_IN_A_TURN});
            let answer = Peer::start(&mut command)?.ask(&request)?;
            result.seconds = result.seconds.min(answer[0]);
            result.mib = result.mib.max(answer[1]);
            result.operations = answer.get(2).copied().unwrap_or(f64::NAN);
        }
    }
    let [ours, row_major, channels_last] = results;
    Ok([ours, if row_major.seconds < channels_last.seconds { row_major } else { channels_last }])
}

fn compare_networks(args: &Args) -> Result<()> {
    let peak = peak::operations_per_second(threads());
    let columns = [
        "Step",
        "ours, ms",
        "PyTorch, ms",
        "× its speed",
        "ours, MiB",
        "PyTorch, MiB",
        "ours, % of peak",
        "PyTorch, %",
    ];
    let mut table = Table::new(&columns);
    for (name, network, batch, size, training) in NETWORKS.into_iter().filter(|(name, ..)| args.wants(name)) {
        let [ours, theirs] = measure(args, &Work::Network { network, batch, size, training })?;
        let share = |seconds: f64| 100.0 * theirs.operations / seconds / peak;
        let speed = theirs.seconds / ours.seconds;
        let (ours_ms, their_ms) = (ours.seconds * 1e3, theirs.seconds * 1e3);
        table.row(name, &[ours_ms, their_ms, speed, ours.mib, theirs.mib, share(ours.seconds), share(theirs.seconds)]);
    }
    table.line(format!("\nThe peak is {:.0} GFLOP/s.", peak / 1e9));
    args.publish("vision", &table.0)
}

fn compare_layers(args: &Args) -> Result<()> {
    let mut table = Table::new(&["Layer, forward and backward", "ours, ms", "PyTorch, ms", "× its speed"]);
    let layers: Vec<(String, Work)> = serde_json::from_str(include_str!("layers.json"))?;
    for (name, work) in layers.into_iter().filter(|(name, _)| args.wants(name)) {
        let [ours, theirs] = measure(args, &work)?.map(|measured| measured.seconds * 1e3);
        table.row(&name, &[ours, theirs, theirs / ours]);
    }
    args.publish("vision layers", &table.0)
}

/// Prints the seconds of a step, and the MiB that the peak has grown by since model and data were made.
fn answer_one_request() -> Result<()> {
    let request: serde_json::Value = serde_json::from_str(&std::io::stdin().lines().next().context("no request")??)?;
    let mut step = serde_json::from_value::<Work>(request["work"].clone())?.step()?;
    let budget = request["budget"].as_f64().context("no budget")?;
    let (seconds, mib) = peak_memory_growth(|| median_seconds(budget, &mut step))?;
    println!("{seconds} {mib}");
    Ok(())
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.child.is_some() {
        return answer_one_request();
    }
    compare_networks(&args)?;
    compare_layers(&args)
}
