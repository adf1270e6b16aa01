//! A mistake in a TOML file, with its place and a hint.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;

#[derive(Debug)]
pub struct Mistake {
    place: String,
    message: String,
    line: String,
    hint: Option<String>,
}

pub fn parse_toml<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, Mistake> {
    toml::from_str(text).map_err(|error| {
        let message = error
            .message()
            .trim()
            .replace("unknown field", "unknown key")
            .replace("missing field", "missing key");
        let mistake = Mistake {
            hint: hint(&message),
            ..Mistake::at(text, path, error.span().unwrap_or(0..0), message)
        };
        mistake.with_lookalike(text, error.span().unwrap_or(0..0))
    })
}

impl Mistake {
    /// Text that was copied from a web page or a word processor holds characters that only look like TOML's.
    fn with_lookalike(self, text: &str, span: Range<usize>) -> Self {
        let line = text.lines().nth(text[..text.floor_char_boundary(span.start)].matches('\n').count());
        // Only what stands outside strings and comments is looked at.
        let bare = line.unwrap_or_default().split(['"', '\'']).step_by(2).flat_map(str::chars);
        let lookalike = bare.take_while(|one| *one != '#').find_map(|one| match one {
            '“' | '”' | '„' | '‘' | '’' => {
                Some((one, "a typographic quote", "type a plain \" in its place"))
            }
            '\u{200b}'..='\u{200d}' | '\u{2060}' => {
                Some((one, "an invisible character", "type the line anew"))
            }
            _ if one.is_whitespace() && !one.is_ascii() => {
                Some((one, "a no-break or other special space", "type a plain space in its place"))
            }
            _ => None,
        });
        let Some((character, what, hint)) = lookalike else { return self };
        Self {
            message: format!("the line has {what} (U+{:04X})", u32::from(character)),
            hint: Some(hint.into()),
            ..self
        }
    }

    pub fn at(text: &str, path: &Path, span: Range<usize>, message: String) -> Self {
        let before = &text[..text.floor_char_boundary(span.start)];
        let number = before.matches('\n').count();
        let line = text.lines().nth(number).unwrap_or_default().trim_start_matches('\u{feff}').trim();
        let line = line.chars().filter(|c| !c.is_control()).take(200).collect();
        Self { place: format!("{}:{}", path.display(), number + 1), message, line, hint: None }
    }
}

fn hint(message: &str) -> Option<String> {
    if message.starts_with("unknown key") {
        // The message quotes the unknown key, then those that are allowed.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let unknown = quoted.next()?.to_lowercase();
        let likeness = |key: &&str| (strsim::jaro_winkler(&unknown, key) * 100.0) as u32;
        return Some(match quoted.max_by_key(likeness).filter(|key| likeness(key) >= 80) {
            Some(key) => format!("did you mean `{key}`?"),
            None => "remove it, or move it under the heading that it belongs to".into(),
        });
    }
    let hints = [
        ("missing key", "add that key under this heading"),
        ("map, expected a sequence", "a heading that can repeat has double brackets, such as [[pool]]"),
        ("expected a sequence", "put the value in square brackets, such as [\"one\"]"),
        ("nonzero", "write a whole number from 1 up"),
        ("expected i32", "write a whole number, without quotes"),
        ("expected a boolean", "write true or false, without quotes"),
        ("expected u", "write a whole number that is not negative, without quotes"),
        ("duplicate key", "keep only one of the two"),
        ("must be quoted", "put the value in double quotes, such as \"4G\""),
        ("invalid", "sizes, durations and other text go in double quotes, such as \"4G\""),
    ];
    hints.into_iter().find(|(sign, _)| message.contains(sign)).map(|(_, hint)| hint.into())
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n  | {}", self.place, self.message, self.line)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Mistake {}
