//! The two ways in which PMI messages are written.
//!
//! A message of version 1 is a line: `cmd=put key=a value=b`. One of version 2 starts with its length in six
//! characters and ends each field with a semicolon, which is doubled within a value: `14    cmd=kvs-fence;`.

const LONGEST_MESSAGE: usize = 64 << 10;
const LENGTH_WIDTH: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Version {
    One,
    Two,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) version: Version,
    fields: Vec<Vec<u8>>,
}

impl Message {
    /// Removes the first message from `unread` if all of it has arrived. An error says what the task has done.
    pub(super) fn take(unread: &mut Vec<u8>, version: Version) -> Result<Option<Self>, String> {
        let (start, end) = match version {
            Version::One => (0, unread.iter().position(|byte| *byte == b'\n').unwrap_or(unread.len()) + 1),
            Version::Two => {
                let Some(digits) = unread.get(..LENGTH_WIDTH) else { return Ok(None) };
                let length = String::from_utf8_lossy(digits).trim().parse::<usize>();
                (LENGTH_WIDTH, LENGTH_WIDTH + length.map_err(|_| "sent a PMI-2 message without its length")?)
            }
        };
        if end > LONGEST_MESSAGE {
            return Err(format!("sent a PMI message of more than {LONGEST_MESSAGE} bytes"));
        }
        let Some(body) = unread.get(start..end) else { return Ok(None) };
        let fields = match version {
            Version::One => body.split(u8::is_ascii_whitespace).map(Vec::from).collect(),
            Version::Two => split_at_semicolons(body),
        };
        unread.drain(..end);
        Ok(Some(Self { version, fields }))
    }

    pub(super) fn get(&self, name: &str) -> Option<&[u8]> {
        self.fields.iter().find_map(|field| field.strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }

    /// Returns a field as text. A missing field reads as empty.
    pub(super) fn text(&self, name: &str) -> String {
        String::from_utf8_lossy(self.get(name).unwrap_or_default()).into_owned()
    }

    /// Writes an answer to this message.
    pub(super) fn answer(&self, command: &str, fields: &[(&str, &[u8])]) -> Vec<u8> {
        // A client with threads tells by this field whose answer it is.
        let thread = self.get("thrid").map(|id| ("thrid", id));
        let mut body = Vec::new();
        for (name, value) in [("cmd", command.as_bytes())].iter().chain(&thread).chain(fields) {
            body.extend(name.bytes().chain([b'=']));
            for &byte in *value {
                body.push(byte);
                if byte == b';' && self.version == Version::Two {
                    body.push(byte);
                }
            }
            body.push(if self.version == Version::Two { b';' } else { b' ' });
        }
        match self.version {
            Version::One => [&body[..body.len() - 1], b"\n"].concat(),
            Version::Two => [format!("{:<LENGTH_WIDTH$}", body.len()).into_bytes(), body].concat(),
        }
    }
}

fn split_at_semicolons(body: &[u8]) -> Vec<Vec<u8>> {
    let (mut fields, mut field, mut bytes) = (Vec::new(), Vec::new(), body.iter().peekable());
    while let Some(&byte) = bytes.next() {
        if byte == b';' && bytes.next_if_eq(&&b';').is_none() {
            fields.push(std::mem::take(&mut field));
        } else {
            field.push(byte);
        }
    }
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_taken_only_when_whole_and_keeps_its_semicolons() {
        let (mut unread, whole) = (Vec::new(), b"29    cmd=x;thrid=7;value=a;;b=c;;;");
        for byte in whole {
            assert!(Message::take(&mut unread, Version::Two).unwrap().is_none());
            unread.push(*byte);
        }
        let message = Message::take(&mut unread, Version::Two).unwrap().unwrap();
        assert_eq!((message.text("value").as_str(), unread.len()), ("a;b=c;", 0));
        assert_eq!(message.answer("x", &[("value", b"a;b=c;")]), whole);
    }

    #[test]
    fn a_message_without_a_length_or_an_end_is_refused() {
        assert!(Message::take(&mut b"cmd=init\n".to_vec(), Version::Two).is_err());
        assert!(Message::take(&mut b"999999".to_vec(), Version::Two).is_err());
        assert!(Message::take(&mut vec![b'a'; LONGEST_MESSAGE], Version::One).is_err());
    }
}
