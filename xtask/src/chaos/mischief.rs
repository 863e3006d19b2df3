//! What surrounds the agent and goes wrong: clients that misbehave, and disks that fill.

use super::{dice::Dice, records::STATE};
use anyhow::Result;
use std::{
    fs::{self, File},
    io::{self, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

pub(super) const RUNTIME: &str = "/run/ballast";

/// Connections that stay open, and are never read.
pub(super) type Loiterers = Vec<Box<dyn Write>>;

/// Sends the agent something that no client should, on one connection or on more than it takes.
pub(super) fn misbehave(dice: &mut Dice) -> Result<Loiterers> {
    let framed = |text: &[u8]| {
        Ok::<_, anyhow::Error>([&u32::try_from(text.len())?.to_be_bytes(), text].concat())
    };
    let sound = framed(br#"{"protocol":1,"request":{"jobs":1000000}}"#)?;
    let noise: Vec<_> = (0..dice.below(300)).map(|_| dice.pick(b"{}[]\":,19e-\\\0\xff")).collect();
    let deep = framed(&[b'['; 16_000])?;
    let choices = [&sound[..], &sound[..dice.below(sound.len())], &noise, &framed(&noise)?, &deep];
    let (bytes, is_http, hangs_up) = (dice.pick(&choices), dice.one_in(4), dice.one_in(2));
    let mut clients = Loiterers::new();
    for _ in 0..dice.pick(&[1, 3, 40]) {
        let mut client: Box<dyn Write> = if is_http {
            Box::new(TcpStream::connect("127.0.0.1:9756")?)
        } else {
            Box::new(UnixStream::connect(Path::new(RUNTIME).join("agent.sock"))?)
        };
        // The agent may have hung up first.
        drop(client.write_all(bytes));
        clients.extend((!hangs_up).then_some(client));
    }
    Ok(clients)
}

/// A disk with no room left, until this is dropped.
pub(super) struct FullDisk(pub(super) PathBuf);

impl FullDisk {
    /// Fills that of the records, or less often that of the journal.
    pub(super) fn new(dice: &mut Dice) -> Result<Self> {
        let disk = dice.pick(&[STATE, STATE, RUNTIME]);
        let full = Self(Path::new(disk).join("filling"));
        fs::create_dir(&full.0)?;
        let mut blocks = File::create(full.0.join("blocks"))?;
        drop(io::copy(&mut io::repeat(0), &mut blocks));
        // No agent could start without an inode for its socket.
        if disk == STATE {
            (0..u32::MAX).find(|inode| File::create(full.0.join(inode.to_string())).is_err());
        }
        Ok(full)
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        drop(fs::remove_dir_all(&self.0));
    }
}
