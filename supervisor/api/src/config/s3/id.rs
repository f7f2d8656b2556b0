//! The ids of users and organizations, and the folders that stand for them.

use std::fmt::Write;

use super::invalid;
use crate::Error;

const MAX_ID: usize = 128;

pub fn check(key: &str, id: &str) -> Result<(), Error> {
    if (1..=MAX_ID).contains(&id.len()) && id.trim() == id && !id.contains(char::is_control) {
        return Ok(());
    }
    Err(invalid(&format!(
        "{id:?} is not a valid {key} id: use up to {MAX_ID} bytes, with no control character and no space at either end"
    )))
}

/// The name of an id's folder, which is mere text in a key, a policy and a session tag.
///
/// A plain id is its own name. Any other has `..XX` in the place of each byte that is not plain, and of each dot.
/// No plain id has `..`, so no two ids have one name.
pub fn folder_name(id: &str) -> String {
    let is_plain = |next: char| next.is_alphanumeric() || "_:=+@-".contains(next);
    if id.chars().all(|next| is_plain(next) || next == '.') && !id.contains("..") && !id.starts_with('.') {
        return id.into();
    }
    let mut name = String::new();
    for next in id.chars() {
        if is_plain(next) {
            name.push(next);
        } else {
            for byte in next.to_string().bytes() {
                let _ = write!(name, "..{byte:02X}");
            }
        }
    }
    name
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::config::s3::is_folder;

    #[test]
    fn a_plain_id_keeps_its_folder() {
        for id in ["u42", "a.b@x.example", "tenant:7=a+b_c-d", "zoë", "a."] {
            assert_eq!(folder_name(id), id);
        }
    }

    #[test]
    fn no_two_ids_share_a_folder_and_none_means_anything_in_a_key_or_a_policy() {
        let pieces =
            ["", "a", ".", "..", "|", "7C", "2E", "/", "*", "${aws:userid}", "\"", " ", "{org}", "€"];
        let longer =
            |ids: Vec<String>| ids.iter().flat_map(|id| pieces.map(|piece| format!("{id}{piece}"))).collect();
        let mut ids = BTreeSet::from_iter((0..4).fold(vec![String::new()], |ids, _| longer(ids)));
        ids.remove("");
        let names = BTreeSet::from_iter(ids.iter().map(|id| folder_name(id)));
        assert_eq!(names.len(), ids.len());
        assert_eq!(names.iter().find(|name| !is_folder(name)), None);
    }
}
