name: bundled
ids: [headline]
