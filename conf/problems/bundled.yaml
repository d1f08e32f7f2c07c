name: bundled
