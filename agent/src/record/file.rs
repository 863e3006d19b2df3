//! A record as a JSON file, with the name and version of its format.

use super::{Record, summary::JobSummary};
use crate::text_of;
use anyhow::{Context, Result, ensure};
use serde::{
    Deserializer, Serialize,
    de::{IgnoredAny, MapAccess, Visitor},
};
use std::{fmt, io::Write, path::Path};

const FORMAT: &str = "ballast-job";
const VERSION: u32 = 1;
/// A rank takes about 10 KiB, so this holds some 50,000 of them.
const MAX_BYTES: u64 = 512 << 20;

#[derive(Serialize)]
struct Written<'a> {
    format: &'a str,
    version: u32,
    /// For readers other than Ballast, which works it out afresh.
    #[serde(skip_serializing_if = "Option::is_none")]
    summary: Option<JobSummary<'a>>,
    #[serde(flatten)]
    record: &'a Record,
}

/// What a file says that it is.
#[derive(Default)]
struct Heading {
    format: Option<String>,
    version: Option<u32>,
}

impl Heading {
    /// Reads no further than it must: in Ballast's own files, two lines.
    fn of(text: &str) -> serde_json::Result<Self> {
        let mut heading = Self::default();
        let read = serde_json::Deserializer::from_str(text).deserialize_map(&mut heading);
        // The parser takes the members that were left unread for an error.
        if heading.is_whole() { Ok(heading) } else { read.map(|()| heading) }
    }

    fn is_whole(&self) -> bool {
        self.format.is_some() && self.version.is_some()
    }
}

impl<'de> Visitor<'de> for &mut Heading {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while !self.is_whole()
            && let Some(key) = map.next_key::<String>()?
        {
            match key.as_str() {
                "format" => self.format = map.next_value()?,
                "version" => self.version = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// Writes `record`, and its summary with it if that can be made.
pub fn write(record: &Record, mut out: impl Write) -> Result<()> {
    let summary = Some(JobSummary::of(record)).filter(|it| it.figures.times.fit());
    let written = Written { format: FORMAT, version: VERSION, summary, record };
    serde_json::to_writer_pretty(&mut out, &written)?;
    Ok(writeln!(out)?)
}

/// `record` on one line, with no summary.
pub fn compact(record: &Record) -> Result<String> {
    Ok(serde_json::to_string(&Written { format: FORMAT, version: VERSION, summary: None, record })?)
}

/// Reads the record in the file at `path`.
pub fn read(path: &Path) -> Result<Record> {
    let record = text_of(path, MAX_BYTES).and_then(|text| parse(&text));
    record.with_context(|| format!("cannot read the job record {}", path.display()))
}

/// Reads a record from its text.
pub fn parse(text: &str) -> Result<Record> {
    const HOW: &str = "`ballast run --output FILE.json` writes one";
    let heading = Heading::of(text).with_context(|| format!("it is not a record ({HOW})"))?;
    ensure!(heading.format.as_deref() == Some(FORMAT), "it is JSON of another kind ({HOW})");
    let version = heading.version.context("it states no version")?;
    ensure!(
        version == VERSION,
        "it is of version {version}, and this Ballast reads version {VERSION}"
    );
    Ok(serde_json::from_str(text)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::examples;

    fn written() -> (Record, String) {
        let (record, mut bytes) = (examples::job(&[&[90, 10]]), Vec::new());
        write(&record, &mut bytes).unwrap();
        (record, String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn a_record_comes_back_whole_however_an_editor_saved_it() {
        let (record, text) = written();
        let utf16: Vec<_> =
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in
            [text.clone().into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into(), utf16]
        {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            assert_eq!(read(file.path()).unwrap(), record);
        }
    }

    #[test]
    fn other_files_are_refused_with_the_cause() {
        let (_, text) = written();
        for (text, cause) in [
            (text.replace("\"version\": 1", "\"version\": 2"), "of version 2"),
            (text.replace("\"host\"", "\"hots\""), "missing field `host` at line"),
            (text[..200].to_owned(), "EOF while parsing"),
            (r#"{"dlbVersion": "3.7.0"}"#.to_owned(), "another kind"),
        ] {
            let error = format!("{:#}", parse(&text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
