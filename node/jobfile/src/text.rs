//! A job file as text: its encoding, the lines that may hold directives, and the words of such a line.

use intertie_slurm_syntax::text::quoted;
pub(super) use intertie_slurm_syntax::text::{encode, is_utf8, keep, readable};

use super::{Fault, fault};

/// Follows a byte-order mark if the file has one, and makes every line end in a line feed.
pub(super) fn decode(bytes: &[u8]) -> String {
    let text = match encoding_rs::Encoding::for_bom(bytes) {
        Some((encoding, mark)) if encoding == encoding_rs::UTF_8 => keep(&bytes[mark..]),
        Some((encoding, _)) => keep(encoding.decode(bytes).0.as_bytes()),
        None => keep(bytes),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// A line of a script that is a comment to the shell.
pub(super) struct Comment<'a> {
    pub(super) number: usize,
    pub(super) text: &'a str,
    /// Whether it comes before the first command, which is where directives are read.
    pub(super) is_in_header: bool,
}

impl<'a> Comment<'a> {
    /// What follows the mark, if the line begins with it in any case and with any indentation.
    pub(super) fn resembling(&self, mark: &str) -> Option<&'a str> {
        let (start, rest) = self.text.trim_start().split_at_checked(mark.len())?;
        let is_whole = rest.chars().next().is_none_or(|next| next.is_whitespace() || next == '-');
        (start.eq_ignore_ascii_case(mark) && is_whole).then_some(rest)
    }
}

/// Stops at a second `#!` line, because the directives after that belong to a script that this one writes.
pub(super) fn comments(text: &str) -> Vec<Comment<'_>> {
    let (mut comments, mut is_in_header) = (Vec::new(), true);
    for (number, text) in (1..).zip(text.lines()) {
        match text.trim_start() {
            "" => {}
            bare if bare.starts_with("#!") && !is_in_header => break,
            bare if bare.starts_with('#') => comments.push(Comment { number, text, is_in_header }),
            _ => is_in_header = false,
        }
    }
    comments
}

/// Quotes and backslashes work as in a shell, but `#` begins a comment even within a word.
pub(super) fn split(line: &str) -> Result<Vec<String>, &'static str> {
    let (mut words, mut word, mut quote, mut characters) = (Vec::new(), None::<String>, None, line.chars());
    while let Some(c) = characters.next() {
        match (c, quote) {
            ('\\', _) => {
                if let Some(escaped) = characters.next() {
                    word.get_or_insert_default().push(escaped);
                }
            }
            ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
            (_, Some(open)) if c == open => quote = None,
            ('#', None) => break,
            (_, None) if c.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    if quote.is_some() { Err("a quote is not closed") } else { Ok(words) }
}

pub(super) fn intertie_lines(text: &str) -> Result<Vec<(usize, Vec<String>)>, Fault> {
    const MARK: &str = "#INTERTIE";
    let mut lines = Vec::new();
    for comment in comments(text) {
        let (Some(rest), line) = (comment.resembling(MARK), comment.number) else { continue };
        if comment.is_in_header && comment.text.starts_with(MARK) {
            let words = split(rest).or_else(|cause| fault(line, cause))?;
            if let Some(word) = words.iter().find(|word| !is_utf8(word)) {
                return fault(line, format!("{} is not UTF-8; save the script as UTF-8", quoted(word)));
            }
            lines.push((line, words));
        } else if !rest.trim_start().starts_with('-') {
            // This is a sentence that begins with the program's name.
        } else if comment.is_in_header {
            return fault(
                line,
                "write #INTERTIE in capitals at the start of the line, or ##INTERTIE to turn it off",
            );
        } else {
            return fault(
                line,
                "this #INTERTIE line comes after the first command; move it up, or write ##INTERTIE to turn it off",
            );
        }
    }
    Ok(lines)
}
