//! A file that a user wrote, and errors that point into it.

use anyhow::{Context, Error, Result, anyhow};
use serde::Deserialize;
use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

/// Enough for 10,000 of Sched's tasks that each name 256 resources.
const MAX_BYTES: u64 = 64 << 20;

pub(crate) struct Source {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
}

impl Source {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = crate::text_of(path, MAX_BYTES)
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), text })
    }

    /// Where `part` of the text begins.
    pub(crate) fn offset(&self, part: &str) -> usize {
        part.as_ptr().addr() - self.text.as_ptr().addr()
    }

    fn line(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|it| *it == b'\n').count() + 1
    }

    pub(crate) fn on_line(&self, line: usize, what: impl Display) -> Error {
        anyhow!("{}:{line}: {what:#}", self.path.display())
    }

    pub(crate) fn error(&self, offset: usize, what: impl Display) -> Error {
        self.on_line(self.line(offset), what)
    }

    /// Reads `part` of the text as JSON.
    pub(crate) fn json<'a, T: Deserialize<'a>>(&self, part: &'a str) -> Result<T> {
        serde_json::from_str(part).map_err(|error| {
            let text = error.to_string();
            let what = text.rsplit_once(" at line ").map_or(&*text, |it| it.0);
            self.on_line(self.line(self.offset(part)) + error.line().saturating_sub(1), what)
        })
    }

    pub(crate) fn toml<T: for<'a> Deserialize<'a>>(&self) -> Result<T> {
        toml::from_str(&self.text)
            .map_err(|it| self.error(it.span().unwrap_or_default().start, it.message()))
    }
}
