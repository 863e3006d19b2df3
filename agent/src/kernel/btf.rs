//! Offsets of kernel fields and types of kernel functions, from the running kernel's BTF (Documentation/bpf/btf.rst).
//! aya parses the same file, but keeps the members of structures private.

use anyhow::{Context, Result, bail};
use itertools::Itertools;
use std::{cell::OnceCell, collections::HashMap};

pub(super) const PATH: &str = "/sys/kernel/btf/vmlinux";

const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;
/// `volatile`, `const` and `restrict`.
const QUALIFIERS: [u32; 3] = [9, 10, 11];

/// The kernel's types.
pub(super) struct Types<'a> {
    words: &'a [[u8; 4]],
    strings: &'a [u8],
    /// The word at which each type begins, by id.
    starts: Vec<usize>,
    /// Structures and enumerations by name.
    named: HashMap<&'a [u8], usize>,
    /// Functions likewise. There are many, and only the scheduler needs them.
    functions: OnceCell<HashMap<&'a [u8], usize>>,
}

impl<'a> Types<'a> {
    pub(super) fn parse(data: &'a [u8]) -> Result<Self> {
        let header = |index: usize| {
            data.as_chunks().0.get(index).map_or(0, |word| u32::from_ne_bytes(*word) as usize)
        };
        let section = |at| data.get(header(1) + header(at)..)?.get(..header(at + 1));
        let (types, strings) = section(2).zip(section(4)).context("the BTF is cut short")?;
        let mut all = Self {
            words: types.as_chunks().0,
            strings,
            starts: vec![0],
            named: HashMap::new(),
            functions: OnceCell::new(),
        };
        let mut at = 0;
        while at < all.words.len() {
            all.starts.push(at);
            let (kind, count) = all.kind_and_count(at);
            if matches!(kind, STRUCT | ENUM) {
                all.named.entry(all.name(at)).or_insert(at);
            }
            at += 3 + match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                ENUM | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                _ => bail!("the BTF holds a kind of type, {kind}, that is newer than Ballast"),
            };
        }
        Ok(all)
    }

    fn word(&self, at: usize) -> u32 {
        self.words.get(at).map_or(0, |word| u32::from_ne_bytes(*word))
    }

    fn name(&self, at: usize) -> &'a [u8] {
        let rest = self.strings.get(self.word(at) as usize..).unwrap_or_default();
        rest.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    fn kind_and_count(&self, at: usize) -> (u32, usize) {
        let info = self.word(at + 1);
        (info >> 24 & 0x1f, (info & 0xffff) as usize)
    }

    /// The byte offset of the first of `members` that `structure` has.
    pub(super) fn offset(&self, structure: &str, members: &[&str]) -> Result<u32> {
        let at = self.named.get(structure.as_bytes());
        at.and_then(|&at| members.iter().find_map(|member| self.member(at, member)))
            .with_context(|| format!("the kernel's BTF has no {structure}.{}", members[0]))
    }

    /// Looks through members that are unnamed structures and unions too.
    fn member(&self, at: usize, wanted: &str) -> Option<u32> {
        let inner = |id: u32| self.starts.get(id as usize).copied();
        match self.kind_and_count(at) {
            (STRUCT | UNION, count) => (0..count).map(|i| at + 3 + 3 * i).find_map(|member| {
                let offset = (self.word(member + 2) & 0xff_ffff) / 8;
                match self.name(member) {
                    b"" => Some(offset + self.member(inner(self.word(member + 1))?, wanted)?),
                    name => (name == wanted.as_bytes()).then_some(offset),
                }
            }),
            (kind, _) if QUALIFIERS.contains(&kind) => {
                self.member(inner(self.word(at + 2))?, wanted)
            }
            _ => None,
        }
    }

    fn structure(&self, name: &str) -> Result<usize> {
        self.named
            .get(name.as_bytes())
            .copied()
            .with_context(|| format!("the kernel's BTF has no {name}"))
    }

    fn id(&self, at: usize) -> u32 {
        // No type has the id 0, which stands for `void`.
        u32::try_from(self.starts[1..].partition_point(|start| *start < at) + 1).unwrap_or(0)
    }

    /// A structure's id, and its size in bytes.
    pub(super) fn id_and_size(&self, structure: &str) -> Result<(u32, u32)> {
        self.structure(structure).map(|at| (self.id(at), self.word(at + 2)))
    }

    /// How many members of a structure come before `member`.
    pub(super) fn position(&self, structure: &str, member: &str) -> Result<u32> {
        let at = self.structure(structure)?;
        let mut names = (0..self.kind_and_count(at).1).map(|i| self.name(at + 3 + 3 * i)).zip(0..);
        let found = names.find(|(name, _)| *name == member.as_bytes());
        Ok(found.with_context(|| format!("the kernel's BTF has no {structure}.{member}"))?.1)
    }

    /// A function's id, and its declaration: `void name(*structure, 64)`, with integers by their bits.
    pub(super) fn function(&self, name: &str) -> Option<(u32, String)> {
        let functions = self.functions.get_or_init(|| {
            let all =
                self.starts.iter().skip(1).filter(|at| self.kind_and_count(**at).0 == FUNCTION);
            all.map(|at| (self.name(*at), *at)).collect()
        });
        let at = *functions.get(name.as_bytes())?;
        let prototype = *self.starts.get(self.word(at + 2) as usize)?;
        let mut parameters = (0..self.kind_and_count(prototype).1)
            .map(|i| self.describe(self.word(prototype + 4 + 2 * i)));
        Some((
            self.id(at),
            format!(
                "{} {name}({})",
                self.describe(self.word(prototype + 2)),
                parameters.join(", ")
            ),
        ))
    }

    fn describe(&self, id: u32) -> String {
        let Some(&at) = self.starts.get(id as usize).filter(|_| id != 0) else {
            return "void".into();
        };
        match self.kind_and_count(at).0 {
            POINTER => format!("*{}", self.describe(self.word(at + 2))),
            STRUCT | UNION => String::from_utf8_lossy(self.name(at)).into_owned(),
            kind if kind == TYPEDEF || QUALIFIERS.contains(&kind) => {
                self.describe(self.word(at + 2))
            }
            _ => self.word(at + 2).saturating_mul(8).to_string(),
        }
    }

    /// Whether `enumeration` has a constant called `wanted`.
    pub(super) fn has_constant(&self, enumeration: &str, wanted: &str) -> bool {
        self.named.get(enumeration.as_bytes()).is_some_and(|&at| {
            (0..self.kind_and_count(at).1).any(|i| self.name(at + 3 + 2 * i) == wanted.as_bytes())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_found_through_unnamed_unions() {
        let strings = b"\0outer\0first\0inner\0";
        let (outer, first, inner) = (1, 7, 13);
        let types = [
            [0, UNION << 24 | 1, 8, inner, 0, 32].as_slice(),
            &[outer, STRUCT << 24 | 2, 24, first, 0, 0, 0, 1, 128],
        ]
        .concat();
        let header = [0x0001_eb9f, 24, 0, 60, 60, 19];
        let data =
            [bytemuck::cast_slice::<u32, u8>(&header), bytemuck::cast_slice(&types), strings];
        let data = data.concat();
        let types = Types::parse(&data).unwrap();
        assert_eq!(types.offset("outer", &["gone", "inner"]).unwrap(), 20);
        let error = types.offset("outer", &["gone"]).unwrap_err();
        assert_eq!(error.to_string(), "the kernel's BTF has no outer.gone");
        assert!(Types::parse(&data[..40]).is_err());
    }
}
