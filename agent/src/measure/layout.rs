//! Puts unwind tables into the kernel, once for each file, and tells it where each process has
//! them mapped.

use super::cfi;
use crate::{
    discover::{
        code::Code,
        files::{self, ImageKey},
        image::Image,
        library::Backing,
        memo::Memo,
        source::Source,
        survey::Mapping,
    },
    kernel::maps::{Maps, Run},
};
use anyhow::{Context, Result};
use ballast_common::{
    units::KernelPid,
    unwind::{Layout, Owner, Rule, Span},
};
use procfs::process::Process;
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

/// One file's rules, then its rows.
struct Table {
    words: Run,
    rules: u32,
}

/// The tables of all files.
pub(super) struct Tables {
    maps: Arc<Maps>,
    loaded: Memo<ImageKey, Table>,
    last_version: AtomicU32,
}

impl Tables {
    pub(super) fn new(maps: Arc<Maps>) -> Self {
        Self { maps, loaded: Memo::default(), last_version: AtomicU32::new(0) }
    }

    pub(super) fn forget_unused(&self) {
        self.loaded.forget_unused();
    }

    fn load(&self, image: &Image, source: &Source) -> Result<Table> {
        let compiled = cfi::compile(&image.geometry, source, &Code::new(image, source)?.marks()?)?;
        let words =
            [bytemuck::cast_slice(&compiled.rules), bytemuck::cast_slice(&compiled.rows)].concat();
        let stored = self.maps.tables.store(&words).or_else(|| {
            self.forget_unused();
            self.maps.tables.store(&words)
        });
        let words = stored.context("the kernel's unwind tables are full")?;
        Ok(Table { words, rules: u32::try_from(compiled.rules.len())? })
    }
}

/// What the kernel knows of one process's code. It forgets when this is dropped.
pub(super) struct Published {
    tables: Arc<Tables>,
    tgid: KernelPid,
    /// `None` where loading failed.
    held: HashMap<ImageKey, Option<Arc<Table>>>,
    spans: Vec<Span>,
    run: Option<Run>,
}

impl Published {
    pub(super) fn new(tables: Arc<Tables>, tgid: KernelPid) -> Self {
        Self { tables, tgid, held: HashMap::new(), spans: Vec::new(), run: None }
    }

    /// Loads the table of a mapping, unless that has been tried.
    pub(super) fn load(&mut self, mapping: &Mapping, process: &Process) -> Result<()> {
        let Backing::Image { key, image, .. } = &mapping.backing else { return Ok(()) };
        if self.held.contains_key(key) {
            return Ok(());
        }
        let open = || files::reopen(process, *key, &mapping.addresses);
        let table = self.tables.loaded.get_or_make(*key, || self.tables.load(image, &open()?));
        // Libraries come and go, and so does the process.
        if table.is_err() && open().is_err() {
            return Ok(());
        }
        self.held.insert(*key, table.as_ref().ok().cloned());
        table.map(drop)
    }

    /// Tells the kernel of these mappings, with every table that any process has loaded.
    pub(super) fn publish(&mut self, mappings: &[Mapping]) -> Result<()> {
        let before = std::mem::take(&mut self.held);
        for mapping in mappings {
            if let Backing::Image { key, .. } = mapping.backing {
                let table =
                    before.get(&key).cloned().or_else(|| self.tables.loaded.get(&key).map(Some));
                self.held.extend(table.map(|table| (key, table)));
            }
        }
        let spans: Vec<_> = mappings.iter().map(|mapping| self.span(mapping)).collect();
        if spans != self.spans {
            let maps = &self.tables.maps;
            let run = maps.spans.store(&spans).context("the kernel's list of mappings is full")?;
            let version =
                self.tables.last_version.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1);
            let layout = Layout {
                first_span: run.range.start,
                spans: run.range.end - run.range.start,
                version,
            };
            maps.layouts.insert(&self.tgid, &layout)?;
            Run::replace(&mut self.run, Some(run));
            self.spans = spans;
        }
        Ok(())
    }

    fn span(&self, mapping: &Mapping) -> Span {
        let (start, end) = (mapping.addresses.start, mapping.addresses.end);
        let mut span =
            Span { start, end, inode: mapping.inode, owner: mapping.owner, ..Span::default() };
        if let Backing::Image { key, image, bias } = &mapping.backing {
            span.base = bias.wrapping_add(image.geometry.lowest());
            match self.held.get(key) {
                Some(Some(table)) => {
                    span.first_rule = table.words.range.start;
                    span.first_row = span.first_rule + table.rules;
                    span.rows = table.words.range.end - span.first_row;
                }
                // Without its rows, MPI's code in this file would pass for the application's.
                Some(None) if !image.functions.is_empty() => span.owner = Owner::SHARED,
                Some(None) => {}
                None => span.without_rows = Rule::PENDING,
            }
        }
        span
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        self.tables.maps.layouts.remove(&self.tgid);
    }
}
