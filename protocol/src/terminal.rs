//! The standard input of a job that has a terminal. It holds the user's keys, and between them the size of their window.

/// No text in UTF-8 holds this byte. A second one after it stands for the byte itself, and a zero begins a size.
const ESCAPE: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Typed {
    Key(u8),
    Size { rows: u16, columns: u16 },
}

impl Typed {
    pub fn encode(self, to: &mut Vec<u8>) {
        match self {
            Self::Key(ESCAPE) => to.extend([ESCAPE, ESCAPE]),
            Self::Key(key) => to.push(key),
            Self::Size { rows, columns } => {
                to.extend([[ESCAPE, 0], rows.to_le_bytes(), columns.to_le_bytes()].concat())
            }
        }
    }

    /// Takes the first item off the bytes. It gives `None` if they do not hold a whole one.
    pub fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (typed, rest) = match **bytes {
            [ESCAPE, 0, a, b, c, d, ref rest @ ..] => {
                (Self::Size { rows: u16::from_le_bytes([a, b]), columns: u16::from_le_bytes([c, d]) }, rest)
            }
            [] | [ESCAPE] | [ESCAPE, 0, ..] => return None,
            [ESCAPE, key, ref rest @ ..] | [key, ref rest @ ..] => (Self::Key(key), rest),
        };
        *bytes = rest;
        Some(typed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_sizes_are_read_back_wherever_the_stream_is_cut() {
        let typed =
            [Typed::Key(0xff), Typed::Key(0), Typed::Size { rows: 0xffff, columns: 80 }, Typed::Key(b'a')];
        let mut bytes = Vec::new();
        typed.iter().for_each(|one| one.encode(&mut bytes));
        for cut in 0..=bytes.len() {
            let mut first = &bytes[..cut];
            let mut read: Vec<_> = std::iter::from_fn(|| Typed::take(&mut first)).collect();
            let mut second = &bytes[cut - first.len()..];
            read.extend(std::iter::from_fn(|| Typed::take(&mut second)));
            assert_eq!(read, typed);
        }
    }
}
