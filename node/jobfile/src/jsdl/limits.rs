//! The limits on a document, which are checked in one pass before its tree is built. The tree's parser has no limit on
//! depth, and cannot say where it met a DOCTYPE or an element that is never closed.

use std::fmt::Display;

use quick_xml::Reader;
use quick_xml::events::Event;

use crate::{Fault, fault};

const DEEPEST: usize = 64;
const MOST_ELEMENTS: usize = 300_000;
const MOST_ATTRIBUTES: usize = 64;

pub(super) fn broken(line: usize, cause: impl Display) -> Fault {
    Fault { line, cause: format!("the XML is broken: {cause}") }
}

pub(super) fn check(text: &str) -> Result<(), Fault> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let (mut open, mut elements) = (Vec::new(), 0);
    let line = |position: usize| 1 + text.bytes().take(position).filter(|byte| *byte == b'\n').count();
    loop {
        let at = reader.buffer_position() as usize;
        let cause = match reader.read_event().map_err(|error| broken(line(at), error))? {
            Event::Start(_) if open.len() == DEEPEST => "elements are nested more than 64 deep",
            Event::Start(_) if elements == MOST_ELEMENTS => "there are more than 300000 elements",
            Event::Start(_) if open.is_empty() && elements > 0 => {
                return Err(broken(line(at), "a second element follows the outermost"));
            }
            Event::Start(start) if start.attributes().nth(MOST_ATTRIBUTES).is_some() => {
                "an element has more than 64 attributes"
            }
            Event::DocType(_) => {
                "a DOCTYPE could define entities without end, and JSDL needs none; remove it"
            }
            Event::Start(start) => {
                open.push((at, start));
                elements += 1;
                continue;
            }
            Event::End(_) => {
                open.pop();
                continue;
            }
            Event::Eof => match open.last() {
                Some((at, start)) => {
                    return Err(broken(
                        line(*at),
                        format!("<{}> is never closed", start.local_name().as_ref()),
                    ));
                }
                None if elements == 0 => return Err(broken(line(at), "it has no element")),
                None => return Ok(()),
            },
            _ => continue,
        };
        return fault(line(at), cause);
    }
}
