//! The screen of `ballast top`: jobs, one job's ranks, one rank's threads, the CPUs, and history.

mod recent;

use super::{
    jobs::{JobLine, efficiency},
    words::{self, percent, plain, steps, time},
};
use crate::record::{Rank, Record, Region, Role, Thread};
use ballast_common::{
    activity::Split,
    units::{Cpu, Nanos},
};
use itertools::Itertools;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::{Line, Span},
    widgets::{Block, Cell, Paragraph, Row, Sparkline, Table, TableState, Wrap},
};
use recent::{Job, Recent, of_callers, total, useful_share};
use std::collections::{BTreeMap, HashMap};

const LEVELS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// What the screen shows, and where its cursors are.
#[derive(Default)]
pub struct Top {
    /// By start, user and id.
    jobs: Vec<Job>,
    /// How busy each CPU is.
    pub cpus: BTreeMap<Cpu, f64>,
    /// Why the figures are old, if they are.
    pub trouble: Option<String>,
    job: usize,
    rank: usize,
    on_ranks: bool,
}

fn share(part: Nanos, states: Recent) -> String {
    let whole = total(states).total();
    if whole == Nanos::ZERO { "-".into() } else { percent(part.share_of(whole)) }
}

fn bar(split: Split, width: usize) -> Line<'static> {
    let [useful, runtime, mpi, unknown] = words::bar(split, width);
    Line::from(vec![useful.green(), runtime.yellow(), mpi.red(), unknown.dim()])
}

fn table(
    frame: &mut Frame,
    area: Rect,
    title: String,
    columns: &[(&str, u16)],
    rows: Vec<Row>,
    cursor: Option<(usize, bool)>,
) {
    let widths = columns.iter().map(|&(_, width)| {
        if width == 0 { Constraint::Fill(1) } else { Constraint::Length(width) }
    });
    let header = Row::new(columns.iter().map(|(name, _)| *name)).bold();
    let focused = cursor.is_some_and(|(_, focused)| focused);
    let block = Block::bordered().title(title).border_style(if focused {
        Style::new().cyan()
    } else {
        Style::new()
    });
    let table = Table::new(rows, widths)
        .header(header)
        .block(block)
        .highlight_symbol("›")
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(
        table,
        area,
        &mut TableState::new().with_selected(cursor.map(|(row, _)| row)),
    );
}

impl Top {
    /// Takes in the running jobs. The cursor stays on its job.
    pub fn refresh(&mut self, records: Vec<Record>) {
        let key = |record: &Record| (record.user.clone(), record.job.clone());
        let chosen = self.jobs.get(self.job).map(|job| key(job.record()));
        let mut before: HashMap<_, _> =
            self.jobs.drain(..).map(|job| (key(job.record()), job)).collect();
        for record in records.into_iter().sorted_by_key(|record| record.start_unix_ns) {
            let mut job = before.remove(&key(&record)).unwrap_or_default();
            job.refresh(record);
            self.jobs.push(job);
        }
        self.job = self.jobs.iter().position(|job| Some(key(job.record())) == chosen).unwrap_or(0);
        self.step(0);
    }

    /// Moves the cursor down, or up.
    pub fn step(&mut self, rows: isize) {
        let cursor = if self.on_ranks { &mut self.rank } else { &mut self.job };
        *cursor = cursor.saturating_add_signed(rows);
        self.job = self.job.min(self.jobs.len().saturating_sub(1));
        let ranks = self.jobs.get(self.job).map_or(0, |job| job.record().ranks().count());
        self.rank = self.rank.min(ranks.saturating_sub(1));
    }

    /// Moves the cursor between the jobs and the ranks.
    pub fn switch(&mut self) {
        self.on_ranks = !self.on_ranks;
    }

    /// Draws the screen.
    pub fn draw(&self, frame: &mut Frame) {
        let height = |rows: usize, most: usize| {
            Constraint::Length(u16::try_from(rows.clamp(1, most)).unwrap_or(1) + 3)
        };
        let tall = usize::from(frame.area().height);
        let ranks = self.jobs.get(self.job).map(Job::ranks).unwrap_or_default();
        let threads = ranks.get(self.rank).map_or(&[][..], |(_, threads)| threads);
        let rows = [
            height(self.jobs.len(), tall / 6 + 1),
            Constraint::Fill(1),
            height(
                threads.len().max(ranks.get(self.rank).map_or(0, |it| it.0.regions.len())),
                tall / 8 + 1,
            ),
            height(2, 2),
            Constraint::Length(1),
        ];
        let [jobs_area, ranks_area, threads_area, bottom, keys] =
            Layout::vertical(rows).areas(frame.area());
        let [history_area, cpus_area] = Layout::horizontal([Constraint::Fill(1); 2]).areas(bottom);
        self.draw_jobs(frame, jobs_area);
        self.draw_ranks(frame, ranks_area, &ranks);
        match ranks.get(self.rank).map(|(rank, _)| &rank.regions).filter(|it| !it.is_empty()) {
            Some(regions) => {
                let [left, right] = Layout::horizontal([Constraint::Fill(3), Constraint::Fill(2)])
                    .areas(threads_area);
                draw_threads(frame, left, threads);
                draw_regions(frame, right, regions);
            }
            None => draw_threads(frame, threads_area, threads),
        }
        self.draw_history(frame, history_area);
        self.draw_cpus(frame, cpus_area, &ranks);
        let help = " ↑↓ choose   Tab jobs or ranks   q quit   █ useful  ░ MPI  ? unknown".dim();
        frame.render_widget(
            self.trouble.as_ref().map_or(help, |it| format!(" {}", plain(it, 300)).red()),
            keys,
        );
    }

    fn draw_jobs(&self, frame: &mut Frame, area: Rect) {
        let rows = self.jobs.iter().map(|job| {
            let line =
                JobLine::of(job.record().job.as_deref().unwrap_or_default(), job.record(), true);
            let now = job.history.front().copied().flatten().map_or("?".into(), percent);
            let about = line
                .problems
                .first()
                .map_or(line.programs.join("+"), |problem| format!("({problem})"));
            let texts = [
                line.job,
                line.user,
                line.ranks.to_string(),
                time(line.elapsed_ns),
                efficiency(line.parallel_efficiency),
                now,
                about,
            ];
            Row::new(texts.map(|text| plain(&text, 200)))
        });
        let columns = [
            ("Job", 14),
            ("User", 9),
            ("Ranks", 5),
            ("Elapsed", 8),
            ("Efficiency", 12),
            ("Now", 6),
            ("Program", 0),
        ];
        let title = if self.jobs.is_empty() { " No MPI job is running " } else { " Jobs " };
        table(
            frame,
            area,
            title.into(),
            &columns,
            rows.collect(),
            Some((self.job, !self.on_ranks)),
        );
    }

    fn draw_ranks(&self, frame: &mut Frame, area: Rect, ranks: &[(&Rank, Vec<(&Thread, Recent)>)]) {
        let lends = ranks.iter().any(|(rank, _)| rank.lending().is_some());
        let rows = ranks.iter().map(|(rank, threads)| {
            let now = of_callers(threads);
            let top = (rank.modules.mpi_functions())
                .max_by_key(|(_, it)| it.time_ns)
                .map(|(name, _)| plain(name, 40))
                .unwrap_or_default();
            let mut shares = [total(now).mpi_ns, now[1].total(), now[2].useful_ns]
                .map(|part| share(part, now).into());
            if lends {
                let lent =
                    rank.lending().map(|it| it.lent_ns + it.lent_to_jobs_ns).unwrap_or_default();
                [shares[1], shares[2]] = [rank.borrowed_ns(), lent].map(|it| time(it).into());
            }
            let place = [
                rank.rank.to_string().into(),
                rank.pid.to_string().into(),
                Cell::from(bar(total(now), 20)),
            ];
            Row::new(place.into_iter().chain(shares).chain([top.into()]))
        });
        let columns = [
            ("Rank", 5),
            ("Pid", 7),
            ("Now", 20),
            ("MPI", 6),
            (if lends { "Borrowed" } else { "Preempted" }, 9),
            if lends { ("Lent", 8) } else { ("Asleep", 6) },
            ("Most time in", 0),
        ];
        table(
            frame,
            area,
            " Ranks ".into(),
            &columns,
            rows.collect(),
            Some((self.rank, self.on_ranks)),
        );
    }

    fn draw_history(&self, frame: &mut Frame, area: Rect) {
        let history = self.jobs.get(self.job).into_iter().flat_map(|job| &job.history);
        let points = history.map(|share| share.map(|share| steps(share, 100) as u64));
        let chart = Sparkline::default()
            .data(points)
            .max(100)
            .direction(ratatui::widgets::RenderDirection::RightToLeft);
        frame.render_widget(
            chart.fg(Color::Green).block(Block::bordered().title(" Efficiency over time ").reset()),
            area,
        );
    }

    /// Many CPUs get one character each. Those that the chosen job's ranks are on are coloured.
    fn draw_cpus(&self, frame: &mut Frame, area: Rect, ranks: &[(&Rank, Vec<(&Thread, Recent)>)]) {
        let threads = ranks
            .iter()
            .flat_map(|(_, threads)| threads)
            .filter(|(it, _)| it.role != Role::Progress);
        let by_cpu = threads
            .filter_map(|(thread, now)| Some((thread.last_cpu?, now[0])))
            .into_grouping_map()
            .fold(Split::default(), |a, _, b| a + b);
        let labelled = self.cpus.len() * 11 <= usize::from(area.width.saturating_sub(2)) * 3;
        let cells = self.cpus.iter().map(|(cpu, busy)| {
            let level = LEVELS[steps(*busy, LEVELS.len() - 1)];
            let text = if labelled {
                format!("{cpu}\u{a0}{level}\u{a0}{:.0}% ", busy * 100.0)
            } else {
                level.into()
            };
            match by_cpu.get(cpu).copied().and_then(useful_share) {
                Some(useful) => {
                    Span::from(text).fg(if useful >= 0.5 { Color::Green } else { Color::Red })
                }
                None => Span::from(text).dim(),
            }
        });
        let block = Block::bordered().title(" CPUs busy (red: mostly in MPI) ");
        frame.render_widget(
            Paragraph::new(cells.collect::<Line>()).wrap(Wrap { trim: true }).block(block),
            area,
        );
    }
}

/// A rank's regions since it started, the longest first.
fn draw_regions(frame: &mut Frame, area: Rect, regions: &[Region]) {
    let rows =
        regions.iter().sorted_by_key(|it| std::cmp::Reverse(it.times.elapsed_ns)).map(|it| {
            let useful = it.times.load().efficiency().map_or("-".into(), percent);
            Row::new([plain(&it.name, 60), words::time(it.times.elapsed_ns), useful])
        });
    table(
        frame,
        area,
        " Its regions ".into(),
        &[("Region", 0), ("Time", 8), ("Useful", 6)],
        rows.collect(),
        None,
    );
}

fn draw_threads(frame: &mut Frame, area: Rect, threads: &[(&Thread, Recent)]) {
    let busiest_first = threads.iter().sorted_by_key(|(_, now)| std::cmp::Reverse(now[0].total()));
    let rows = busiest_first.map(|(thread, now)| {
        let shares = [now[0].total(), now[1].total(), now[2].total(), total(*now).mpi_ns]
            .map(|part| share(part, *now));
        let tid = thread.tid.map_or(format!("×{}", thread.count), |tid| tid.to_string());
        let place = [tid, plain(&thread.name, 15), format!("{:?}", thread.role).to_lowercase()];
        Row::new(place.into_iter().chain(shares).chain([thread.cpus.to_string()]))
    });
    let columns = [
        ("Tid", 7),
        ("Name", 15),
        ("Role", 8),
        ("On CPU", 6),
        ("Preempted", 9),
        ("Asleep", 6),
        ("MPI", 6),
        ("CPUs", 0),
    ];
    table(
        frame,
        area,
        format!(" Threads of the chosen rank ({}) ", threads.len()),
        &columns,
        rows.collect(),
        None,
    );
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples::job;
    use ratatui::{Terminal, backend::TestBackend};

    fn screen(top: &Top, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| top.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn now_is_the_time_since_the_earlier_record() {
        let (mut top, mut later) = (Top::default(), job(&[&[90]]));
        later.worlds[0].ranks[0].threads[0].on_cpu.mpi_ns += Nanos::millis(3000);
        later.worlds[0].ranks[0].threads[0].on_cpu.useful_ns += Nanos::millis(1000);
        top.refresh(vec![job(&[&[90]])]);
        top.refresh(vec![later]);
        let screen = screen(&top, 80, 24);
        assert!(
            screen.contains("87.5% ±0.0  25.0%") && screen.contains("█████░░░░░░░░░░░░░░░ 75.0%"),
            "{screen}"
        );
    }

    #[test]
    fn the_cursor_scrolls_through_many_ranks_on_a_screen_of_any_size() {
        let mut top = Top { cpus: (0..256).map(|cpu| (Cpu(cpu), 1.0)).collect(), ..Top::default() };
        assert!(screen(&top, 80, 24).contains("No MPI job is running"));
        top.refresh(vec![job(&[&[50; 256]])]);
        top.switch();
        top.step(1000);
        assert!(screen(&top, 80, 24).contains("›255"));
        assert_eq!(
            [(1, 1), (10, 5), (300, 100)].map(|(w, h)| screen(&top, w, h).lines().count()),
            [1, 5, 100]
        );
    }
}
