//! Text that keeps every byte which a user wrote, also those that are no UTF-8.

/// A byte that is no part of valid UTF-8 is kept as the private-use character this far above it.
/// A Latin-1 value in a directive can then be turned back into the bytes that were written.
const RAW: u32 = 0x10_ff00;

fn raw_byte(character: char) -> Option<u8> {
    u32::from(character).checked_sub(RAW).map(|byte| byte as u8).filter(|byte| !byte.is_ascii())
}

/// Turns any bytes into text, from which `encode` gives the same bytes again.
pub fn keep(bytes: &[u8]) -> String {
    let raw = |byte: &u8| char::from_u32(RAW + u32::from(*byte));
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match raw_byte(character) {
                Some(_) => text.extend(character.to_string().as_bytes().iter().filter_map(raw)),
                None => text.push(character),
            }
        }
        text.extend(chunk.invalid().iter().filter_map(raw));
    }
    text
}

pub fn encode(text: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match raw_byte(character) {
            Some(byte) => bytes.push(byte),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    bytes
}

pub fn is_utf8(text: &str) -> bool {
    text.chars().all(|character| raw_byte(character).is_none())
}

/// Replaces the bytes that are no UTF-8, for text that people will read.
pub fn readable(text: &str) -> String {
    String::from_utf8_lossy(&encode(text)).into()
}

/// Returns enough of what a user wrote to recognise it.
pub fn quoted(text: &str) -> String {
    format!("{:?}", readable(&text[..text.floor_char_boundary(80)]))
}
