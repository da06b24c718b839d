"""What users pass in: settings, parameter trees and masks."""
