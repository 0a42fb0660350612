//! Recognises what gets saved in place of a file whose download failed.

/// What `bytes` are, if they are one of the things that get saved in place of a download.
pub fn failed_download(bytes: &[u8]) -> Option<&'static str> {
    let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes).trim_ascii_start();
    let starts = |prefix: &[u8]| {
        text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    if bytes.is_empty() {
        Some("the file is empty")
    } else if starts(b"version https://git-lfs") {
        Some("the file is a Git LFS pointer; `git lfs pull` fetches its contents")
    } else if starts(b"<!doctype") || starts(b"<html") || starts(b"<?xml") {
        Some("the file is a web page (HTML), as a failed download leaves")
    } else {
        None
    }
}
