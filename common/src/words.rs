//! The wording that errors and reports share.

/// "1 rank", "2 ranks".
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A user's text, with nothing in it that a terminal would act on, and at most `most` characters.
pub fn plain(text: &str, most: usize) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().collect() } else { vec![c] };
    let mut characters: Vec<_> = text.chars().flat_map(escape).take(most + 1).collect();
    if characters.len() > most {
        characters.truncate(most - 1);
        characters.push('…');
    }
    characters.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_steer_a_terminal() {
        assert_eq!(plain("a\x1b[2J\né", 40), "a\\u{1b}[2J\\né");
        assert_eq!(plain("éééééé", 4), "ééé…");
    }
}
