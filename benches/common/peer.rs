//! A process that answers each line of JSON with a line of numbers.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// It is stopped between its answers, since a pool's idle threads spin for a while, and would slow the next contender.
pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { answers: BufReader::new(child.stdout.take().context("no pipe")?), child })
    }

    pub fn ask(&mut self, request: &Value) -> Result<Vec<f64>> {
        self.send(request)?;
        self.receive()
    }

    pub fn send(&mut self, request: &Value) -> Result<()> {
        self.signal("CONT")?;
        Ok(writeln!(self.child.stdin.as_mut().context("no pipe")?, "{request}")?)
    }

    pub fn receive(&mut self) -> Result<Vec<f64>> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "a peer gave no answer");
        self.signal("STOP")?;
        Ok(line.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
    }

    fn signal(&self, name: &str) -> Result<()> {
        let status = Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())).status()?;
        ensure!(status.success(), "a peer didn't take SIG{name}");
        Ok(())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.child.stdin = None;
        let _ = self.signal("CONT");
        let _ = self.child.wait();
    }
}
