//! Internal to tensorkiln: graphs to something that runs or links.
