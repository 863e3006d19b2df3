//! `ballast top`: the terminal, the keys, and a refresh each second.

use crate::report::top::Top;
use anyhow::{Result, ensure};
use ballast_common::{client, units::Cpu, wire::Request};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use std::{
    collections::BTreeMap,
    io::IsTerminal,
    time::{Duration, Instant},
};

const REFRESH: Duration = Duration::from_secs(1);

pub(super) fn top() -> Result<()> {
    let mut top = Top::default();
    top.refresh(client::ask(&Request::Running)?);
    ensure!(
        std::io::stdout().is_terminal(),
        "`top` needs a terminal: use `ballast jobs` in scripts"
    );
    let result = watch(&mut ratatui::try_init()?, top);
    ratatui::restore();
    result
}

/// Each online CPU's ticks so far: idle, and in all. See proc(5).
fn cpu_ticks() -> BTreeMap<Cpu, (u64, u64)> {
    let text = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    let cpus = text.lines().filter_map(|line| {
        let (number, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
        let ticks: Vec<u64> =
            ticks.split(' ').take(8).filter_map(|ticks| ticks.parse().ok()).collect();
        Some((Cpu(number.parse().ok()?), (ticks.get(3..5)?.iter().sum(), ticks.iter().sum())))
    });
    cpus.collect()
}

fn watch(terminal: &mut DefaultTerminal, mut top: Top) -> Result<()> {
    let (mut ticks, mut next) = (cpu_ticks(), Instant::now() + REFRESH / 4);
    loop {
        terminal.draw(|frame| top.draw(frame))?;
        if !event::poll(next.saturating_duration_since(Instant::now()))? {
            next = Instant::now() + REFRESH;
            let before = std::mem::replace(&mut ticks, cpu_ticks());
            let busy = ticks.iter().filter_map(|(cpu, (idle, all))| {
                let (was_idle, was_all) = before.get(cpu)?;
                Some((
                    *cpu,
                    1.0 - idle.saturating_sub(*was_idle) as f64
                        / all.saturating_sub(*was_all).max(1) as f64,
                ))
            });
            top.cpus = busy.collect();
            top.trouble = client::ask(&Request::Running)
                .map(|it| top.refresh(it))
                .err()
                .map(|it| format!("{it:#}"));
        } else if let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Up | KeyCode::Char('k') => top.step(-1),
                KeyCode::Down | KeyCode::Char('j') => top.step(1),
                KeyCode::PageUp => top.step(-10),
                KeyCode::PageDown => top.step(10),
                KeyCode::Tab | KeyCode::BackTab | KeyCode::Enter => top.switch(),
                _ => {}
            }
        }
    }
}
