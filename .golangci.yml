version: "2"
linters:
  default: standard
  enable:
    - copyloopvar
    - durationcheck
    - intrange
    - misspell
    - nolintlint
    - unconvert
    - wastedassign
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
