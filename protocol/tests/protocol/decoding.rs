//! Bytes that are not a value give an error: no panic, and no allocation beyond the largest message.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use intertie_protocol::codec::{self, LARGEST};
use intertie_protocol::*;

use crate::sample::SOUND;
use crate::vectors::{self, Vector};

thread_local! {
    static LARGEST_REQUEST: Cell<usize> = const { Cell::new(0) };
}

/// Notes each thread's largest request. The system may grant a huge one that is never touched, so merely
/// surviving would show nothing.
struct Watcher;

#[global_allocator]
static ALLOCATOR: Watcher = Watcher;

// SAFETY: both calls go unchanged to the system's allocator, and the note allocates nothing.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Watcher {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_REQUEST.set(LARGEST_REQUEST.get().max(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn largest_request<T>(work: impl FnOnce() -> T) -> (T, usize) {
    LARGEST_REQUEST.set(0);
    (work(), LARGEST_REQUEST.get())
}

const HUGE: [u64; 6] = [LARGEST as u64 - 100, LARGEST as u64 + 1, 1 << 30, 1 << 40, 1 << 63, u64::MAX];

#[test]
fn every_truncation_is_refused() {
    for Vector { name, bytes, decode } in vectors::all() {
        for length in 0..bytes.len() {
            assert!(decode(&bytes[..length]).is_err(), "{name} cut to {length} bytes");
        }
    }
}

#[test]
fn trailing_bytes_are_refused() {
    for Vector { name, bytes, decode } in vectors::all() {
        for extra in [1, 64] {
            let error = decode(&[bytes.clone(), vec![0; extra]].concat()).expect_err(&name);
            assert_eq!(
                error.to_string(),
                format!("malformed bytes: {extra} bytes follow the value"),
                "{name}"
            );
        }
    }
}

#[test]
fn a_huge_length_is_refused_without_a_large_allocation() {
    let vectors = vectors::all();
    // A nested document, a string, a sequence of structures, and a sequence inside a document.
    let fields = [("Message.Propose", 4), ("Message.Refuse", 36), ("Message.Advert", 12), (Card::TAG, 81)];
    for (name, offset) in fields {
        let vector = vectors.iter().find(|vector| vector.name == name).unwrap();
        for length in HUGE {
            let mut bytes = vector.bytes.clone();
            bytes[offset..offset + 8].copy_from_slice(&length.to_le_bytes());
            let (result, request) = largest_request(|| (vector.decode)(&bytes));
            assert!(result.is_err(), "{name} with length {length}");
            assert!(request <= LARGEST, "{name} with length {length} asked for {request} bytes");
        }
    }
}

#[test]
fn a_huge_number_at_any_offset_causes_no_large_allocation() {
    assert_eq!(largest_request(|| vec![0u8; 2 * LARGEST]).1, 2 * LARGEST, "the watcher sees requests");
    for Vector { name, bytes, decode } in vectors::all() {
        for offset in 0..bytes.len().saturating_sub(7) {
            for number in HUGE {
                let mut bytes = bytes.clone();
                bytes[offset..offset + 8].copy_from_slice(&number.to_le_bytes());
                let (_, request) = largest_request(|| decode(&bytes));
                assert!(request <= LARGEST, "{name} with {number} at {offset} asked for {request} bytes");
            }
        }
    }
}

#[test]
fn a_value_has_at_most_one_mebibyte() {
    let of_size = |size: usize| codec::decode::<String>(&codec::encode(&"x".repeat(size - 8)));
    assert!(of_size(1 << 20).is_ok());
    assert!(of_size((1 << 20) + 1).is_err());
}

#[test]
fn flags_and_texts_have_one_form() {
    assert_eq!(codec::decode::<bool>(&[1]), Ok(true));
    assert!(codec::decode::<bool>(&[2]).is_err());
    assert_eq!(codec::decode::<Option<u8>>(&[1, 7]), Ok(Some(7)));
    assert!(codec::decode::<Option<u8>>(&[2, 7]).is_err());
    assert!(codec::decode::<String>(&[1, 0, 0, 0, 0, 0, 0, 0, 0xff]).is_err());
    assert!(codec::decode::<Name>(&codec::encode(&"north")).is_ok());
    assert!(codec::decode::<Name>(&codec::encode(&"../north")).is_err());
}

#[test]
fn one_kind_of_document_is_not_read_as_another() {
    let grant = SOUND.evidence().contract.grant;
    let error = Signed::<Acceptance>::from_bytes(grant.bytes().to_vec()).unwrap_err();
    assert_eq!(error.to_string(), "malformed bytes: expected a document of kind intertie/acceptance/1");
}
