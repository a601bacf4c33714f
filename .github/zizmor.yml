rules:
  # It asks for `uses: $/...`, which actionlint refuses.
  self-repository:
    disable: true
