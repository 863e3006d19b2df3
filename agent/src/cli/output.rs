//! Where a report goes. A file is tried before the job starts, and keeps what it holds until the
//! new report is complete.

use super::caller::{Caller, on_behalf};
use crate::{kernel::child::Credentials, record::Record, report::Format};
use anstream::{
    AutoStream,
    stream::{AsLockedWrite, RawStream},
};
use anyhow::{Context, Result, ensure};
use clap::Args;
use std::{
    fs::{self, File},
    io::{self, IsTerminal, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

#[derive(Args)]
pub(super) struct OutputArgs {
    /// Write the report to FILE
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The report's format [default: by FILE's extension, or text]
    #[arg(long, short)]
    format: Option<Format>,
}

/// A file that is known to be writable.
pub(super) struct OutputFile {
    path: PathBuf,
    format: Format,
    owner: Option<Credentials>,
    /// Held where the file cannot be replaced by another: a pipe, a device, or a file in a
    /// directory that the user cannot write to.
    in_place: Option<File>,
}

fn sibling(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let directory = path.parent().unwrap_or(Path::new("/"));
    tempfile::Builder::new()
        .prefix(".ballast")
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(directory)
}

impl OutputArgs {
    pub(super) fn is_file(&self) -> bool {
        self.output.is_some()
    }

    pub(super) fn path(&self) -> Option<&Path> {
        self.output.as_deref()
    }

    /// The format of the file, or else of what is printed.
    pub(super) fn format(&self) -> Format {
        self.format.or(self.output.as_deref().map(Format::of_file)).unwrap_or(Format::Text)
    }

    /// The format of what is printed: text, if a file gets the report too.
    pub(super) fn printed(&self) -> Format {
        if self.is_file() { Format::Text } else { self.format() }
    }

    /// Checks that the file, if there is one, can be written, and that a binary format has one.
    pub(super) fn open(&self, caller: Option<&Caller>) -> Result<Option<OutputFile>> {
        let Some(given) = &self.output else {
            // The standard streams are for text, and `run` shares them with its job.
            ensure!(
                !self.format.is_some_and(Format::is_binary),
                "that format is binary, and needs --output FILE (for a pipe, /dev/stdout)"
            );
            return Ok(None);
        };
        let format = self.format();
        let owner = caller.map(|caller| caller.credentials.clone());
        let open = || {
            let path = std::path::absolute(given)?;
            ensure!(
                !given.as_os_str().as_encoded_bytes().ends_with(b"/"),
                "that names a directory"
            );
            let found = match fs::symlink_metadata(&path) {
                Ok(found) => Some(found),
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                Err(error) => return Err(error.into()),
            };
            let Some(found) = found else {
                // Every task of a step tries this at once, so the name itself is left alone.
                sibling(&path)?;
                return Ok((path, None));
            };
            let file = File::options().append(true).create(true).open(&path)?;
            ensure!(
                !(format.is_binary() && file.is_terminal()),
                "that is a terminal, and the format is binary"
            );
            let replaceable = found.is_file() && sibling(&path).is_ok();
            Ok((path, (!replaceable).then_some(file)))
        };
        let (path, in_place) =
            on_behalf(owner.as_ref(), open).with_context(|| cannot_write(given))?;
        Ok(Some(OutputFile { path, format, owner, in_place }))
    }

    pub(super) fn print(
        &self,
        record: &Record,
        stream: impl RawStream + AsLockedWrite,
    ) -> Result<()> {
        let format = self.printed();
        let mut bytes = Vec::new();
        format.write(record, &mut bytes)?;
        print(
            &bytes,
            if format == Format::Text {
                AutoStream::auto(stream)
            } else {
                AutoStream::always_ansi(stream)
            },
        )
    }
}

/// A reader that has gone, as `head` does, is no error.
pub(super) fn print(bytes: &[u8], mut stream: impl Write) -> Result<()> {
    match stream.write_all(bytes) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot print"),
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}

impl OutputFile {
    pub(super) fn write(self, record: &Record) -> Result<()> {
        let mut bytes = Vec::new();
        self.format.write(record, &mut bytes).with_context(|| cannot_write(&self.path))?;
        if self.format == Format::Text {
            bytes = anstream::adapter::strip_bytes(&bytes).into_vec();
        }
        self.put(&bytes)
    }

    /// Gives any file new contents, in the same careful way.
    pub(super) fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
        let file =
            OutputArgs { output: Some(path.into()), format: Some(Format::Text) }.open(None)?;
        file.map_or(Ok(()), |it| it.put(bytes))
    }

    pub(super) fn put(self, bytes: &[u8]) -> Result<()> {
        let write = || {
            if let Some(mut file) = self.in_place.as_ref() {
                // What the job wrote to /dev/stdout stays, even where that is a file.
                if file.metadata()?.is_file()
                    && !["/dev", "/proc"].iter().any(|it| self.path.starts_with(it))
                {
                    file.set_len(0)?;
                }
                return Ok(file.write_all(bytes)?);
            }
            let mut file = sibling(&self.path)?;
            file.write_all(bytes)?;
            if let Ok(old) = fs::metadata(&self.path) {
                file.as_file().set_permissions(old.permissions())?;
            }
            Ok(file.persist(&self.path).map(drop)?)
        };
        on_behalf(self.owner.as_ref(), write).with_context(|| cannot_write(&self.path))
    }
}
