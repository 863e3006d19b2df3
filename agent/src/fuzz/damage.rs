//! Ways to damage binary fields, text and JSON.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};
use serde_json::Value;

/// Numbers at which arithmetic goes wrong, and some others.
pub(super) fn number() -> impl Strategy<Value = u64> {
    let near_power = (0..=64_u32, -2..=2_i64)
        .prop_map(|(bits, off)| 1_u64.unbounded_shl(bits).wrapping_add_signed(off));
    prop_oneof![0..4_u64, 0..4096_u64, near_power, u64::MAX - 64.., any::<u64>()]
}

/// Names that a terminal, a browser, a spreadsheet or a reader of ours could take for more than names.
const NAMES: [&str; 16] = [
    "",
    "\u{1b}[2J\u{7}\r",
    "a\0b\n",
    "<script>",
    "=1+1,\"",
    "Ångström 数据",
    "0-2047",
    "posix",
    "library:a",
    "library:a/library:a",
    "calls",
    "version",
    "(table full)",
    "/a:/b:/",
    "open",
    "progress",
];

/// A new value for one aligned little-endian field.
#[derive(Clone, Debug)]
pub(super) struct Poke {
    place: Index,
    bytes: usize,
    value: u64,
    is_added: bool,
}

pub(super) fn pokes(most: usize) -> impl Strategy<Value = Vec<Poke>> {
    let poke = (any::<Index>(), select(&[1, 2, 4, 8, 8][..]), number(), any::<bool>());
    vec(
        poke.prop_map(|(place, bytes, value, is_added)| Poke { place, bytes, value, is_added }),
        0..most,
    )
}

pub(super) fn poke(data: &mut [u8], pokes: &[Poke]) {
    for &Poke { place, bytes, value, is_added } in pokes {
        let bytes = bytes.min(data.len());
        let at = place.index(data.len() / bytes) * bytes;
        let (field, mut old) = (&mut data[at..][..bytes], [0; 8]);
        old[..bytes].copy_from_slice(field);
        let base = if is_added { u64::from_le_bytes(old) } else { 0 };
        field.copy_from_slice(&base.wrapping_add(value).to_le_bytes()[..bytes]);
    }
}

/// One of the `sound` texts, with a few of its words, numbers and signs changed, dropped or repeated.
pub(super) fn text(sound: &'static [&'static str]) -> impl Strategy<Value = String> {
    fn tokens(text: &str) -> Vec<String> {
        let characters: Vec<_> = text.chars().collect();
        let runs = characters.chunk_by(|a, b| a.is_alphanumeric() && b.is_alphanumeric());
        runs.map(String::from_iter).collect()
    }
    let known = select(sound.iter().flat_map(|it| tokens(it)).collect::<Vec<_>>());
    let new = prop_oneof![
        3 => known,
        2 => number().prop_map(|it| it.to_string()),
        1 => select(&NAMES[..]).prop_map(String::from),
    ];
    (select(sound), vec((any::<Index>(), 0..2_usize, new, 0..3_usize), 0..4)).prop_map(
        |(text, edits)| {
            let mut tokens = tokens(text);
            for (place, dropped, new, times) in edits {
                let at = place.index(tokens.len() + 1);
                tokens.splice(at..tokens.len().min(at + dropped), vec![new; times]);
            }
            tokens.concat()
        },
    )
}

/// A change to one node of a JSON document, which mostly leaves it of its type.
#[derive(Clone, Debug)]
pub(super) struct Edit {
    place: Index,
    child: Index,
    way: u8,
    number: u64,
    name: &'static str,
}

pub(super) fn edits(most: usize) -> impl Strategy<Value = Vec<Edit>> {
    let edit = (any::<[Index; 2]>(), 0..32_u8, number(), select(&NAMES[..]));
    vec(
        edit.prop_map(|([place, child], way, number, name)| Edit {
            place,
            child,
            way,
            number,
            name,
        }),
        0..most,
    )
}

/// Calls `visit` on each node, parents first.
fn walk(value: &mut Value, visit: &mut impl FnMut(&mut Value)) {
    visit(value);
    match value {
        Value::Array(items) => items.iter_mut().for_each(|it| walk(it, visit)),
        Value::Object(members) => members.values_mut().for_each(|it| walk(it, visit)),
        _ => {}
    }
}

pub(super) fn edit(document: &mut Value, edits: &[Edit]) {
    for edit in edits {
        let mut nodes = 0;
        walk(document, &mut |_| nodes += 1);
        let mut before = Some(edit.place.index(nodes));
        walk(document, &mut |node| {
            if before == Some(0) {
                edit.change(node);
            }
            before = before.and_then(|it| it.checked_sub(1));
        });
    }
}

impl Edit {
    fn change(&self, node: &mut Value) {
        match (node, self.way) {
            (node, 0) => *node = Value::Null,
            (Value::Number(it), way) if it.is_f64() => {
                let scale = [1e-300, -1.0, 0.01, 1e280][usize::from(way % 4)];
                *it = serde_json::Number::from_f64(self.number as f64 * scale).unwrap();
            }
            // What is small may be held in few bits.
            (Value::Number(it), ..28) if it.as_u64() < Some(1 << 16) => {
                *it = (self.number % (1 << 32)).into();
            }
            (node @ (Value::Number(_) | Value::Null), _) => *node = self.number.into(),
            (Value::Bool(it), _) => *it = !*it,
            (Value::String(it), way) => *it = self.name.repeat(if way > 28 { 300 } else { 1 }),
            (Value::Array(items), 8..) if !items.is_empty() => {
                items.push(self.child.get(items).clone());
            }
            (Value::Array(items), _) => items.clear(),
            (Value::Object(members), way) if !members.is_empty() => {
                let key = members.keys().nth(self.child.index(members.len())).unwrap().clone();
                let value = if way < 8 { members.remove(&key) } else { members.get(&key).cloned() };
                members.insert(self.name.into(), value.unwrap());
            }
            (Value::Object(_), _) => {}
        }
    }
}
