"""`stoker tune`: runs the measurements that `policy/tuning` asks for on real workers, and reports them."""
